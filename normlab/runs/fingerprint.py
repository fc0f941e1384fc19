"""What a model computes on a few seeded random tokens.

A checkpoint records this for the live model. Whatever loads its weights must compute the same, which catches weights
that were saved in the wrong order and model code that has changed since.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from normlab.common.errors import InputError
from normlab.common.storage import Json
from normlab.model.attention import Scope
from normlab.model.decoder import Decoder

TOKENS = 16
LOGITS_PER_TOKEN = 4
TOLERANCE = 1e-3  # of the logits' RMS
JITTER = 1e-6  # about what another device's rounding does to a block's output
JITTER_MARGIN = 30

Forward = Callable[[Tensor], Tensor]  # tokens (1, time) to fp32 logits (1, time, vocab)


@dataclass(frozen=True)
class Fingerprint:
    tokens: list[int]
    ids: list[int]  # whose logits are recorded, at every position
    logits: list[list[float]]
    tolerance: float

    @classmethod
    def take(cls, model: Decoder, forward: Forward | None = None) -> "Fingerprint | None":
        """None for a model whose logits are not finite. `forward` is for a model that an engine must call."""
        draws = random.Random(0)
        tokens = [draws.randrange(model.vocab_size) for _ in range(min(TOKENS, model.config.seq_len))]
        ids = [draws.randrange(model.vocab_size) for _ in range(LOGITS_PER_TOKEN)]
        logits = _logits(model, forward, tokens, ids)
        # A model near divergence magnifies rounding, and must still load on other hardware.
        with _jittered(model):
            noise = (_logits(model, forward, tokens, ids) - logits).abs().max()
        tolerance = torch.maximum(TOLERANCE * logits.square().mean().sqrt(), JITTER_MARGIN * noise)
        return cls(tokens, ids, logits.tolist(), tolerance.item()) if tolerance.isfinite() else None

    def check(self, model: Decoder, source: object, forward: Forward | None = None) -> None:
        """Refuses a model, in eval mode, that does not compute this. `source` names its weights."""
        tokens = self.tokens[: model.config.seq_len]
        expected = torch.tensor(self.logits[: len(tokens)], dtype=torch.float64)
        difference = (_logits(model, forward, tokens, self.ids) - expected).abs().max().item()
        if not difference <= self.tolerance:
            raise InputError(
                f"{source} does not compute what it did in training: logits differ by {difference:.2g}, and rounding "
                f"explains {self.tolerance:.2g}. Use the model code and settings that trained it; the run's "
                "provenance.json names the commit."
            )


def stored_fingerprint(index: Json) -> Fingerprint | None:
    """From checkpoint.json, which need not have one."""
    return Fingerprint(**index["fingerprint"]) if index.get("fingerprint") else None


def masked_scope(tokens: Tensor) -> Scope:
    """With a mask, attention stays on SDPA, which takes fp32 on any device."""
    time = tokens.size(1)
    return Scope(mask=torch.ones(1, 1, time, time, dtype=torch.bool, device=tokens.device).tril())


@torch.no_grad()
def _logits(model: Decoder, forward: Forward | None, tokens: list[int], ids: list[int]) -> Tensor:
    inputs = torch.tensor([tokens])
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        logits = forward(inputs) if forward else model(inputs.to(model.embed.weight.device))
    finally:
        torch.set_float32_matmul_precision(precision)
    return logits[0, :, ids].double().cpu()


@contextmanager
def _jittered(model: Decoder) -> Iterator[None]:
    draws = torch.Generator().manual_seed(0)

    def jitter(module: object, inputs: object, output: Tensor) -> Tensor:
        return output * (1 + JITTER * torch.randn(output.shape, generator=draws)).to(output.device)

    with ExitStack() as hooks:
        for module in (model.embed, *model.blocks):
            hooks.enter_context(module.register_forward_hook(jitter))
        yield
