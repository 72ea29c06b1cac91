"""download.py FOLDER: save the example's model where the compute nodes can read it."""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"

AutoTokenizer.from_pretrained(MODEL).save_pretrained(sys.argv[1])
AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(sys.argv[1])
