"""Any torch optimizer's state as JSON and named tensors, so that a checkpoint holds no pickle."""

from collections import defaultdict, deque
from typing import Any

import torch
from torch import Tensor

_SEQUENCES = {"list": list, "tuple": tuple, "set": set}
_FROM_THE_CONFIG = ("params", "lr", "betas", "eps", "weight_decay", "momentum")


class Unsavable(Exception):
    """A value that is no number, text, tensor or container of them."""


class StateEncoder:
    """It collects the tensors that it meets. A parameter is stored as its name."""

    def __init__(self, parameters: dict[str, Tensor], prefix: str = "") -> None:
        self.names = {id(tensor): name for name, tensor in parameters.items()}
        self.prefix = prefix
        self.tensors: dict[str, Tensor] = {}

    def encode(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if id(value) in self.names:
            return {"parameter": self.names[id(value)]}
        if isinstance(value, Tensor):
            key = f"{self.prefix}{len(self.tensors)}"
            self.tensors[key] = value.detach().to("cpu", copy=True).contiguous()
            return {"tensor": key, "on_cpu": value.is_cpu}
        if isinstance(value, torch.optim.Optimizer):  # one that a plug-in's optimizer leaves some of its work to
            groups = [{k: v for k, v in group.items() if k not in _FROM_THE_CONFIG} for group in value.param_groups]
            return {"optimizer": self.encode(value.state), "groups": self.encode(groups)}
        if type(value) in (dict, defaultdict):
            return {"dict": [[self.encode(key), self.encode(item)] for key, item in value.items()]}
        if type(value) is deque:
            return {"deque": list(map(self.encode, value)), "maxlen": value.maxlen}
        if type(value) in _SEQUENCES.values():
            return {type(value).__name__: list(map(self.encode, value))}
        raise Unsavable(f"a {type(value).__name__}")


class StateDecoder:
    def __init__(self, parameters: dict[str, Tensor], tensors: dict[str, Tensor], device: torch.device) -> None:
        self.parameters = parameters
        self.tensors = tensors
        self.device = device

    def decode(self, stored: Any, fresh: Any = None) -> Any:
        """`fresh` is what a new optimizer has in its place, such as an inner optimizer to load into."""
        if not isinstance(stored, dict):
            return stored
        if "parameter" in stored:
            return self.parameters[stored["parameter"]]
        if "tensor" in stored:
            tensor = self.tensors[stored["tensor"]]
            # torch keeps a step count on the CPU. Anything larger belongs with the parameters.
            stays = stored["on_cpu"] and tensor.dim() == 0
            return tensor.to("cpu" if stays else self.device, copy=True)
        if "optimizer" in stored:
            fresh.state.update(self.decode(stored["optimizer"]))
            for group, settings in zip(fresh.param_groups, self.decode(stored["groups"]), strict=True):
                group.update(settings)
            return fresh
        if "dict" in stored:
            items = {self.decode(key): self.decode(item) for key, item in stored["dict"]}
            return defaultdict(fresh.default_factory, items) if isinstance(fresh, defaultdict) else items
        if "deque" in stored:
            return deque(map(self.decode, stored["deque"]), stored["maxlen"])
        ((kind, members),) = stored.items()
        return _SEQUENCES[kind](map(self.decode, members))
