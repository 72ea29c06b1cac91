"""worker.py MODEL: continue each line of stdin, and print the result as one line of JSON."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

torch.set_num_threads(1)
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1]).eval()


def continued(prompt: str) -> str:
    tokens = model.generate(
        **tokenizer(prompt, return_tensors="pt"),
        max_new_tokens=8,
        do_sample=False,
        pad_token_id=tokenizer.eos_token_id,
    )
    return tokenizer.decode(tokens[0])


continued("The first call loads more code.")
print("ready", file=sys.stderr, flush=True)
for line in sys.stdin:
    if prompt := line.strip():
        print(json.dumps({"prompt": prompt, "text": continued(prompt)}), flush=True)
