"""PyTorch's optimizers, behind a gate that scales the gradients or drops the step."""

from collections.abc import Sequence
from typing import Any

import torch

from normlab.configs.schema import OptimConfig
from normlab.configs.storage import Json
from normlab.model.decoder import Decoder


class Gate(torch.optim.Optimizer):
    """Clipping, the loss scale and skipping, applied inside whichever ZeRO stage calls `step`.

    DeepSpeed's own versions differ by stage: stage 0, for one, applies a NaN gradient.
    """

    grad_factor: float | None = 1.0  # None drops the step

    def step(self, closure: Any = None) -> Any:
        if self.grad_factor is None:
            return
        every_group = self.param_groups
        self.param_groups = [group for group in every_group if not group["left_to_muon"]]
        grads = [p.grad for group in self.param_groups for p in group["params"] if p.grad is not None]
        if grads and self.grad_factor != 1:
            torch._foreach_mul_(grads, self.grad_factor)
        super().step()
        self.param_groups = every_group


def is_block_matrix(name: str, shape: Sequence[int]) -> bool:
    return name.startswith("blocks.") and len(shape) > 1


def is_left_to_muon(config: OptimConfig, name: str, shape: Sequence[int]) -> bool:
    return config.name == "muon" and is_block_matrix(name, shape)


def moments_of(config: OptimConfig, name: str, shape: Sequence[int]) -> tuple[str, ...]:
    """The tensors that the optimizer keeps for a parameter."""
    if config.name == "sgd":
        return ("momentum_buffer",) if config.momentum else ()
    return ("momentum_buffer",) if is_left_to_muon(config, name, shape) else ("exp_avg", "exp_avg_sq")


def build_optimizer(config: OptimConfig, model: Decoder) -> Gate:
    groups: dict[tuple, Json] = {}
    for name, parameter in model.named_parameters():
        shape = getattr(parameter, "ds_shape", parameter.shape)  # ZeRO 3 empties a parameter
        # muP's rules; both ratios are 1 without it. A decoupled decay makes up for the smaller rate.
        lr_scale = 1 / model.config.width_ratio if is_block_matrix(name, shape) else 1.0
        depth_ratio = model.config.depth_ratio if name.startswith("blocks.") else 1.0
        settings = {
            "lr_scale": lr_scale,
            "eps": config.eps / model.config.width_ratio / depth_ratio,
            "weight_decay": config.decay / (1 if config.name == "adam" else lr_scale) if len(shape) > 1 else 0.0,
            "left_to_muon": is_left_to_muon(config, name, shape),
        }
        groups.setdefault(tuple(settings.values()), {**settings, "params": []})["params"].append(parameter)
    adam = {"betas": config.betas}
    kinds: dict[str, tuple[type, Json]] = {
        "adamw": (torch.optim.AdamW, {**adam, "fused": True}),
        "adam": (torch.optim.Adam, {**adam, "fused": True}),
        "radam": (torch.optim.RAdam, {**adam, "decoupled_weight_decay": True, "foreach": True}),
        "sgd": (torch.optim.SGD, {"momentum": config.momentum, "foreach": True}),
    }
    kind, options = kinds["adamw" if config.name == "muon" else config.name]
    return type(kind.__name__, (Gate, kind), {})(list(groups.values()), lr=config.lr, **options)
