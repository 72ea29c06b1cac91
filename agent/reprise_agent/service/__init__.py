"""The daemon: callers, live jobs and the gRPC service."""
