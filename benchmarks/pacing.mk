.PHONY: benchmark-storm benchmark-leases benchmark-planner

PACING_BENCHMARK = env PYTHONPATH=.:integration TESTBED_PRODUCT=$(TESTBED)/product $(BIN)/python -m

# The store is mounted in a namespace of its own, so that nothing outlives the run.
benchmark-storm: test-tools
	dpkg --status libfuse2 >/dev/null 2>&1 || { $(APT_INSTALL) libfuse2; }
	$(SUDO) unshare --mount $(PACING_BENCHMARK) benchmarks.storm $(ARGS)

benchmark-leases: develop
	$(PACING_BENCHMARK) benchmarks.leases $(ARGS)

benchmark-planner: test-tools
	$(SUDO) $(PACING_BENCHMARK) benchmarks.planner $(ARGS)
