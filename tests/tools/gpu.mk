# What `make gpu-check` finds on a GPU machine: Python 3.12 with PyTorch, and nothing of Reprise.
slow-test-tools: gpu-bundle $(TESTBED)/gpu-machine/ready

$(TESTBED)/gpu-machine/ready:
	$(SUDO) rm -rf $(@D)
	$(SUDO) sh -c "umask 022 && $$(command -v micromamba || echo micromamba) create --quiet --yes \
		--prefix $(@D) --channel conda-forge python=3.12 'pytorch=*=cpu_generic*' numpy && touch $@"
