"""When and in which type the ranks exchange their gradients, under ZeRO 1 and 2."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from normlab.training.group import Group


def accumulate_in_fp32(zero: Any, matrices: list[nn.Parameter]) -> None:
    """bf16 matrices would get bf16 gradients and buckets. Over 512 micro-batches that loses half of the gradient."""
    for matrix in matrices:
        matrix.grad_dtype = torch.float32
    zero._gradient_reduction_buffer_dtype = lambda: torch.float32


@contextmanager
def keeping_gradients_local(engine: Any) -> Iterator[None]:
    """ZeRO 2 exchanges nothing in this backward pass. The next one exchanges the sum, while it still computes.

    DeepSpeed's `coalesce_grad_reduction` sets the same two flags, but exchanges only after the last pass has ended.
    """
    engine.inside_no_sync_ctxt = engine.optimizer._coalesce_grad_reduction = True
    try:
        yield
    finally:
        engine.inside_no_sync_ctxt = engine.optimizer._coalesce_grad_reduction = False


def average(gradients: list[Tensor], group: Group) -> None:
    """In place and in one exchange, for the few parameters that stay outside ZeRO."""
    if gradients and group.world_size > 1:
        means = group.sum(torch.cat(gradients)) / group.world_size
        for gradient, mean in zip(gradients, means.split([len(each) for each in gradients]), strict=True):
            gradient.copy_(mean)
