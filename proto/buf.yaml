# What `make contract` and the tests hold against released.binpb.
version: v2
breaking:
  use: [FILE]
  # CRIU's own messages.
  ignore: [reprise_proto/v1/criu.proto]
