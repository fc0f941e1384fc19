"""The released parameter measures, which knew a parameter by its name and rank."""

from collections.abc import Mapping

import numpy as np
from torch import nn

from normlab.common.storage import Json
from normlab.diagnostics.parameter_measures import BlockParameters
from normlab.model.roles import ParameterInfo, Role


class ParameterMeasures(BlockParameters):
    def __init__(self, shapes: Mapping[str, tuple[int, ...]], n_layer: int) -> None:
        infos = [_by_name(name, shape) for name, shape in shapes.items()]
        vars(self).update(vars(BlockParameters.by_role(infos, n_layer)))


def _by_name(name: str, shape: tuple[int, ...]) -> ParameterInfo:
    role: Role | None = None
    if len(shape) > 1:
        role = "matrix"
    elif name.endswith("_norm.weight"):
        role = "gain"
    block = int(name.split(".")[1]) if name.startswith("blocks.") else None
    return ParameterInfo(name, tuple(shape), role, None, block)


def gradient_measures(model: nn.Module, n_layer: int) -> Json:
    squares = [0.0 if p.grad is None else p.grad.double().square().sum().item() for p in model.parameters()]
    model.zero_grad()
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    return ParameterMeasures(shapes, n_layer).of_gradients(np.array(squares))
