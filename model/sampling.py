"""Text generation, one token at a time."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor


@torch.no_grad()
def sample(
    logits_of: Callable[[Tensor], Tensor], prompt: list[int], count: int, seq_len: int, temperature: float, seed: int
) -> Iterator[int]:
    """Up to `count` new tokens. Past the context, the model sees the last `seq_len`. Temperature 0 is greedy."""
    generator = torch.Generator().manual_seed(seed)
    tokens = list(prompt)
    for _ in range(count):
        logits = logits_of(torch.tensor([tokens[-seq_len:]]))[0, -1].float().nan_to_num().cpu().double()
        if temperature == 0:
            tokens.append(int(logits.argmax()))
        else:
            tokens.append(int(torch.multinomial((logits / temperature).softmax(-1), 1, generator=generator)))
        yield tokens[-1]
