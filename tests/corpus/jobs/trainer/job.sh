WANDB_MODE=offline python -u finetune.py "$@"
python tracked.py
