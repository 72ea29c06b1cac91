.PHONY: benchmark-nccl-gate

benchmark-nccl-gate: install
	$(BIN)/python -m benchmarks.nccl_gate $(ARGS)
