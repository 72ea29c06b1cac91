.PHONY: benchmark-warm-start

benchmark-warm-start: install $(TESTBED)/example/ready
	$(BIN)/python benchmarks/warm_start.py $(BIN)/reprise $(TESTBED)/workloads/bin/python \
		$(TESTBED)/example/model $(ARGS)
