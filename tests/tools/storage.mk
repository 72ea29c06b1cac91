# SeaweedFS, a real S3 server.
test-tools: $(TESTBED)/s3/ready

$(TESTBED)/s3/ready:
	$(SUDO) rm -rf $(@D)
	$(SUDO) sh -c "umask 022 && $$(command -v micromamba || echo micromamba) create --quiet --yes \
		--prefix $(@D) --channel conda-forge seaweedfs && touch $@"
