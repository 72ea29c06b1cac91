.PHONY: gpu-bundle gpu-check

GPU_BUNDLE ?= build/gpu-bundle.pyz
# On the GPU machine: the Python that has PyTorch.
GPU_PYTHON ?= python3

gpu-bundle: develop
	$(BIN)/python -m benchmarks.gpu_bundle $(GPU_BUNDLE)

# It has no prerequisite, since it must work without a network. Try ARGS=--help.
gpu-check:
	$(GPU_PYTHON) $(GPU_BUNDLE) $(ARGS)
