.PHONY: benchmark

# ARGS goes to the benchmark: try ARGS=--help.
benchmark: test-tools
	$(SUDO) env PYTHONPATH=.:integration TESTBED_PRODUCT=$(TESTBED)/product \
		TESTBED_WORKLOADS=$(TESTBED)/workloads $(BIN)/python -m benchmarks.checkpoint $(ARGS)
