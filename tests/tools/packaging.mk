# Shells to complete in.
test-tools: $(TESTBED)/shells/ready

$(TESTBED)/shells/ready:
	$(call CONDA_INSTALL,zsh fish)
	$(SUDO) touch $@
