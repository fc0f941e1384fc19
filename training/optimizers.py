"""PyTorch's optimizers, behind a gate that scales the gradients or drops the step."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from normlab.configs.schema import OptimConfig

# The tensors that each optimizer keeps per parameter.
MOMENTS = {
    "adamw": ("exp_avg", "exp_avg_sq"),
    "adam": ("exp_avg", "exp_avg_sq"),
    "radam": ("exp_avg", "exp_avg_sq"),
    "sgd": ("momentum_buffer",),
}


class Gate(torch.optim.Optimizer):
    """Clipping, the loss scale and skipping, applied inside whichever ZeRO stage calls `step`.

    DeepSpeed's own versions differ by stage: stage 0, for one, applies a NaN gradient.
    """

    grad_factor: float | None = 1.0  # None drops the step

    def step(self, closure: Any = None) -> Any:
        if self.grad_factor is None:
            return
        if self.grad_factor != 1:
            grads = [p.grad for group in self.param_groups for p in group["params"] if p.grad is not None]
            torch._foreach_mul_(grads, self.grad_factor)
        super().step()


def moments_of(config: OptimConfig) -> tuple[str, ...]:
    return () if config.name == "sgd" and not config.momentum else MOMENTS[config.name]


def build_optimizer(config: OptimConfig, parameters: Iterable[nn.Parameter]) -> Gate:
    matrices: list[nn.Parameter] = []
    others: list[nn.Parameter] = []
    for parameter in parameters:
        # ZeRO 3 empties a parameter, and keeps its shape in ds_shape.
        (matrices if len(getattr(parameter, "ds_shape", parameter.shape)) > 1 else others).append(parameter)
    groups = [{"params": matrices, "weight_decay": config.decay}, {"params": others, "weight_decay": 0.0}]
    adam = {"betas": config.betas, "eps": config.eps}
    kinds: dict[str, tuple[type, dict[str, Any]]] = {
        "adamw": (torch.optim.AdamW, {**adam, "fused": True}),
        "adam": (torch.optim.Adam, {**adam, "fused": True}),
        "radam": (torch.optim.RAdam, {**adam, "decoupled_weight_decay": True, "foreach": True}),
        "sgd": (torch.optim.SGD, {"momentum": config.momentum, "foreach": True}),
    }
    kind, options = kinds[config.name]
    gated = type(kind.__name__, (Gate, kind), {})
    return gated([group for group in groups if group["params"]], lr=config.lr, **options)
