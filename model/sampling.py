"""Text generation, one token at a time."""

from collections.abc import Iterator

import torch

from normlab.model.decoder import Decoder


@torch.no_grad()
def sample(model: Decoder, prompt: list[int], count: int, temperature: float, seed: int) -> Iterator[int]:
    """Up to `count` new tokens. Past the context, the model sees the last `seq_len`. Temperature 0 is greedy."""
    generator = torch.Generator().manual_seed(seed)
    tokens = list(prompt)
    for _ in range(count):
        context = torch.tensor([tokens[-model.config.seq_len :]], device=model.embed.weight.device)
        logits = model(context)[0, -1].double().cpu()
        if temperature == 0:
            tokens.append(int(logits.argmax()))
        else:
            tokens.append(int(torch.multinomial((logits / temperature).softmax(-1), 1, generator=generator)))
        yield tokens[-1]
