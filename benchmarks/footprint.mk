.PHONY: benchmark-footprint

# PRODUCT may name an unpacked bundle.
benchmark-footprint: test-tools
	$(SUDO) env PYTHONPATH=.:integration TESTBED_PRODUCT=$(or $(PRODUCT),$(TESTBED)/product) \
		$(BIN)/python -m benchmarks.footprint $(ARGS)
