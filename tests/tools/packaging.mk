# Shells to complete in, the two module systems, and the glibc of Rocky and RHEL 8.
.PHONY: slow-packaging-tools
test-tools: $(TESTBED)/shells/ready
TOOLS_packaging := slow-packaging-tools
slow-test-tools: slow-packaging-tools

slow-packaging-tools: bundle $(TESTBED)/lmod/ready $(TESTBED)/environment-modules/ready $(TESTBED)/glibc-2.28/ready

$(TESTBED)/shells/ready: | develop
	$(call CONDA_INSTALL,zsh fish)
	$(SUDO) touch $@

$(TESTBED)/lmod/ready $(TESTBED)/environment-modules/ready: | develop
	$(call CONDA_INSTALL,$(notdir $(@D)))
	$(SUDO) touch $@

$(TESTBED)/glibc-2.28/ready: | develop
	$(call CONDA_INSTALL,sysroot_linux-64=2.28)
	$(SUDO) touch $@
