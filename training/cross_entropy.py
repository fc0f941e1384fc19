"""The head and the loss in one pass, a few tokens at a time, so that the logits are never all in memory."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normlab.data.batches import PADDING
from normlab.model.decoder import soft_capped

LOGITS_AT_ONCE = {"cpu": 1 << 24, "cuda": 1 << 28}
VOCAB_MULTIPLE = 128  # 16-bit kernels are slow on other widths

Score = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def score_logits(
    logits: Tensor, targets: Tensor, vocab_size: int, softcap: float | None, z_loss: float
) -> tuple[Tensor, Tensor]:
    """The summed cross-entropy, and the sum that is minimised. The padding of the vocabulary is cut off here."""
    logits = soft_capped(logits[:, :vocab_size].float(), softcap)
    cross_entropy = F.cross_entropy(logits, targets, ignore_index=PADDING, reduction="sum")
    if not z_loss:
        return cross_entropy, cross_entropy
    return cross_entropy, cross_entropy + z_loss * logits.logsumexp(-1).square().sum()


class HeadLoss(torch.autograd.Function):
    """The loss is the last thing computed, so each chunk's gradient is known at once, and its logits can go."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, score: Score, dtype: torch.dtype, learns: bool
    ) -> tuple[Tensor, Tensor]:
        vocab_size = len(weight)
        is_half_precision = dtype != x.dtype
        matrix = F.pad(weight.to(dtype), (0, 0, 0, -vocab_size % VOCAB_MULTIPLE)) if is_half_precision else weight
        size = max(LOGITS_AT_ONCE[x.device.type] // len(matrix), 1)
        cross_entropy, objective = x.new_zeros(()), x.new_zeros(())
        ctx.grads = (torch.empty_like(x), torch.zeros_like(weight, dtype=x.dtype)) if learns else None
        for start in range(0, len(x), size):
            chunk = x[start : start + size].detach().to(dtype)
            logits = (chunk @ matrix.detach().t()).requires_grad_(learns)
            with torch.set_grad_enabled(learns):
                losses = score(logits, targets[start : start + size])
            cross_entropy, objective = cross_entropy + losses[0], objective + losses[1]
            if ctx.grads:
                (grad,) = torch.autograd.grad(losses[1], logits)
                ctx.grads[0][start : start + size] = grad @ matrix
                if is_half_precision:
                    ctx.grads[1].add_((grad.t() @ chunk)[:vocab_size])
                else:
                    ctx.grads[1].addmm_(grad.t(), chunk)
        ctx.mark_non_differentiable(cross_entropy)
        return cross_entropy, objective

    @staticmethod
    def backward(ctx: Any, _: Tensor, scale: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return *(grad.mul_(scale) for grad in grads), None, None, None, None
