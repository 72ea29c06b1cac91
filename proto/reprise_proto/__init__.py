"""The gRPC contract and a small typed client."""
