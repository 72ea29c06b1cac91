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

# The last release, from this clone's history, for the tests of upgrades: its packages, its chart
# and the recipe of its image.
RELEASE := 7014bd5
slow-test-tools: $(TESTBED)/release-$(RELEASE)/ready
TOOLS_faults += $(TESTBED)/release-$(RELEASE)/ready
TOOLS_kubernetes += $(TESTBED)/release-$(RELEASE)/ready

$(TESTBED)/release-$(RELEASE)/ready: | develop
	rm -rf build/release && mkdir -p build/release && git archive $(RELEASE) | tar -x -C build/release
	$(SUDO) sh -c 'umask 022 && $(BIN)/uv pip install --quiet --compile-bytecode --link-mode=copy --no-deps \
		--python $(PYTHON) --build-constraints build/release/locks/build.txt \
		--target $(@D) build/release && \
		cp -r build/release/integration/kubernetes $(@D) && touch $@'
