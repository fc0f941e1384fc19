"""The norm that fills a slot, and fixed scales."""

import torch
from torch import Tensor, nn

from normlab.configs.registry import find_part
from normlab.configs.schema import ModelConfig
from normlab.model.fused import FusedRMSNorm
from normlab.model.roles import declare


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if self.training and x.is_cpu and not torch.compiler.is_compiling():
            return FusedRMSNorm.apply(x, self.weight, self.eps)
        return super().forward(x)


def norm_if(present: bool, config: ModelConfig, width: int | None = None) -> nn.Module:
    """A norm, or the identity for an empty slot."""
    return make_norm(config, width) if present else nn.Identity()


def make_norm(config: ModelConfig, width: int | None = None) -> nn.Module:
    """A norm of the configured kind, by default over the residual stream."""
    width = width or config.d_model
    if config.norm_sha256:
        return find_part("norm", config.norm, config.norm_sha256)(width)
    if config.norm == "layernorm":
        norm = declare(nn.LayerNorm(width, config.norm_eps, bias=config.bias), "weight", "gain", 1.0)
        return declare(norm, "bias", "bias", 0.0) if config.bias else norm
    return declare(RMSNorm(width, config.norm_eps), "weight", "gain", 1.0)


def apply_norm(norm: nn.Module, x: Tensor) -> Tensor:
    """For a norm inside a branch, whose input is in 16 bits under mixed precision while the norm is not."""
    if isinstance(norm, nn.Identity):
        return x
    parameter = next(norm.parameters(), None)
    dtype = torch.promote_types(x.dtype, torch.float32) if parameter is None else parameter.dtype
    return norm(x.to(dtype)).to(x.dtype)


def scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale
