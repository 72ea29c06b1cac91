# grpcurl, and buf to find a breaking change in the .proto files.
test-tools: $(TESTBED)/grpc/ready

$(TESTBED)/grpc/ready: | develop
	$(call CONDA_INSTALL,grpcurl buf)
	$(SUDO) touch $@

# Makes what has been added to the contract a part of what may not be broken.
.PHONY: contract
contract: $(TESTBED)/grpc/ready
	$(TESTBED)/grpc/bin/buf breaking proto --against proto/released.binpb
	$(TESTBED)/grpc/bin/buf build proto --exclude-source-info --output proto/released.binpb
