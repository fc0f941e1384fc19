"""The norm that fills a slot."""

from torch import Tensor, nn

from normlab.configs.schema import ModelConfig


def norm_if(present: bool, config: ModelConfig, width: int | None = None) -> nn.Module:
    """A norm of the configured kind, or the identity for an empty slot."""
    if not present:
        return nn.Identity()
    if config.norm == "layernorm":
        return nn.LayerNorm(width or config.d_model, config.norm_eps, bias=config.bias)
    return nn.RMSNorm(width or config.d_model, config.norm_eps)


def apply_norm(norm: nn.Module, x: Tensor) -> Tensor:
    """For a norm inside a branch, whose input is in 16 bits under mixed precision while its gain is not."""
    weight = getattr(norm, "weight", None)
    return x if weight is None else norm(x.to(weight.dtype)).to(x.dtype)
