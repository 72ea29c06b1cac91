.PHONY: benchmark-multinode

benchmark-multinode: test-tools
	$(SUDO) env PYTHONPATH=.:integration TESTBED_PRODUCT=$(TESTBED)/product \
		$(BIN)/python -m benchmarks.multinode $(ARGS)
