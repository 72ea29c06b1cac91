"""A tiny GPT-2 under the Hugging Face Trainer, reporting to wandb and TensorBoard."""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(0)
torch.set_num_threads(1)
steps = 300 * int(sys.argv[1])
config = GPT2Config(
    vocab_size=256, n_positions=64, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
)
texts = torch.randint(4, (512, 64)).cumsum(1)
Trainer(
    model=GPT2LMHeadModel(config),
    args=TrainingArguments(
        output_dir="model",
        max_steps=steps,
        logging_steps=1,
        save_steps=steps // 3,
        report_to=["wandb", "tensorboard"],
        disable_tqdm=True,
        use_cpu=True,
    ),
    train_dataset=[{"input_ids": text, "labels": text} for text in texts],
).train()
