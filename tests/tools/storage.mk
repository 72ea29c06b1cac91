# SeaweedFS, a real S3 server.
test-tools: $(TESTBED)/s3/ready

$(TESTBED)/s3/ready:
	$(SUDO) rm -rf $(@D)
	$(SUDO) sh -c "umask 022 && $$(command -v micromamba || echo micromamba) create --quiet --yes \
		--prefix $(@D) --channel conda-forge seaweedfs && touch $@"

# Azurite, Microsoft's emulator of Blob Storage. It needs a newer Node.js than Debian's.
.PHONY: azurite
slow-test-tools: azurite
TOOLS_faults += azurite
azurite: $(TESTBED)/azurite/ready

$(TESTBED)/azurite/ready:
	$(SUDO) rm -rf $(@D)
	$(SUDO) sh -c "umask 022 && $$(command -v micromamba || echo micromamba) create --quiet --yes \
		--prefix $(@D) --channel conda-forge 'nodejs>=22' && PATH=$(@D)/bin:\$$PATH npm install --global \
		--prefix $(@D) --silent --no-audit --no-fund --ignore-scripts azurite@3.37.0 && touch $@"
