"""Backward passes written by hand, where on a CPU autograd's would be a chain of small kernels."""

from typing import Any

import torch
from torch import Tensor


class FusedRMSNorm(torch.autograd.Function):
    """On a CPU, torch has one backward kernel for LayerNorm and a chain of small ones for RMSNorm."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(len(gain)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, gain, scale)
        return (x * scale).mul_(gain)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, gain, scale = ctx.saved_tensors
        # LayerNorm's gradient at a mean of zero, with the mean that it subtracts put back.
        backward = torch.ops.aten.native_layer_norm_backward
        of_x, of_gain, _ = backward(
            grad, x, gain.shape, torch.zeros_like(scale), scale, gain, None, (True, True, False)
        )
        return of_x.addcmul_((grad @ gain)[..., None], scale, value=1 / len(gain)), of_gain, None


class FusedReLU2(torch.autograd.Function):
    """The gradient of relu(x)² is 2·relu(x), which takes one pass where autograd makes four."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        positive = x.relu()
        ctx.save_for_backward(positive)
        return positive * positive

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.addcmul(grad.new_zeros(()), grad, ctx.saved_tensors[0], value=2)
