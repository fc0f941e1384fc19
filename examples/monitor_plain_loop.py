"""The monitor in a plain PyTorch loop. A tiny Llama learns to count.

python examples/monitor_plain_loop.py runs/plain
"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import normlab


def main(out_dir: str) -> None:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    with normlab.Monitor(model, out_dir, every=20) as monitor:
        for _ in range(60):
            tokens = (torch.randint(64, (8, 1)) + torch.arange(16)) % 64
            loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
            monitor.log(loss)  # after backward, before clipping
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "runs/plain")
