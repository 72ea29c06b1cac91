# What `make gpu-check` finds on a GPU machine: Python 3.12 with PyTorch, and nothing of Reprise.
slow-test-tools: gpu-bundle $(TESTBED)/gpu-machine/ready

$(TESTBED)/gpu-machine/ready: | develop
	$(call CONDA_INSTALL,python=3.12 'pytorch * cpu_generic*' numpy)
	$(SUDO) touch $@

# What the gate must agree with: NCCL's header, and the symbols of a CUDA build of PyTorch.
slow-test-tools: $(TESTBED)/nccl/ready
TOOLS_nccl := $(TESTBED)/nccl/ready

$(TESTBED)/nccl/ready: $(TESTBED)/workloads/ready
	$(SUDO) sh -ec 'umask 022; mkdir -p $(@D)/wheels; cd $(@D)/wheels; \
		$(TESTBED)/workloads/bin/pip download --quiet --no-deps torch==2.14.1 nvidia-nccl-cu13==2.30.7; \
		for wheel in *.whl; do $(PYTHON) -m zipfile -e $$wheel .; done; \
		cp nvidia/nccl/include/nccl.h ..; \
		readelf --wide --relocs torch/lib/libtorch_cuda.so >../torch-relocations; \
		cd ..; rm -r wheels; touch ready'
