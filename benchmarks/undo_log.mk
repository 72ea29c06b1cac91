.PHONY: benchmark-undo-log

benchmark-undo-log: test-tools
	$(SUDO) env PYTHONPATH=.:integration TESTBED_PRODUCT=$(TESTBED)/product \
		TESTBED_WORKLOADS=$(TESTBED)/workloads $(BIN)/python -m benchmarks.undo_log $(ARGS)
