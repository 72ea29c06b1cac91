.PHONY: benchmark-screen

benchmark-screen: develop
	$(BIN)/python -m benchmarks.screening $(BIN)/reprise $(ARGS)
