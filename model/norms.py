"""The norm that fills a slot, and fixed scales."""

from typing import Any

import torch
from torch import Tensor, nn

from normlab.configs.schema import ModelConfig


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if self.training and x.is_cpu and not torch.compiler.is_compiling():
            return FusedRMSNorm.apply(x, self.weight, self.eps)
        return super().forward(x)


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


def norm_if(present: bool, config: ModelConfig, width: int | None = None) -> nn.Module:
    """A norm of the configured kind, or the identity for an empty slot."""
    if not present:
        return nn.Identity()
    if config.norm == "layernorm":
        return nn.LayerNorm(width or config.d_model, config.norm_eps, bias=config.bias)
    return RMSNorm(width or config.d_model, config.norm_eps)


def apply_norm(norm: nn.Module, x: Tensor) -> Tensor:
    """For a norm inside a branch, whose input is in 16 bits under mixed precision while its gain is not."""
    weight = getattr(norm, "weight", None)
    return x if weight is None else norm(x.to(weight.dtype)).to(x.dtype)


def scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale
