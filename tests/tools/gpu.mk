# What `make gpu-check` finds on a GPU machine: Python 3.12 with PyTorch, and nothing of Reprise.
slow-test-tools: gpu-bundle $(TESTBED)/gpu-machine/ready

$(TESTBED)/gpu-machine/ready: | develop
	$(call CONDA_INSTALL,python=3.12 'pytorch * cpu_generic*' numpy)
	$(SUDO) touch $@
