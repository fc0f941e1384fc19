"""The monitor in transformers' Trainer, which needs `accelerate`. A tiny GPT-2 learns to count.

python examples/monitor_trainer.py runs/trainer
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import normlab


def main(out_dir: str) -> None:
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    rows = [(start + torch.arange(16)) % 64 for start in range(64)]
    arguments = TrainingArguments(out_dir, max_steps=60, learning_rate=3e-3, save_strategy="no", report_to="none")
    trainer = Trainer(
        GPT2LMHeadModel(config),
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        callbacks=[normlab.MonitorCallback(out_dir, every=20)],
    )
    trainer.train()


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "runs/trainer")
