"""The processes over which a measure is taken."""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor


class Ranks(Protocol):
    @property
    def world_size(self) -> int: ...

    @property
    def device(self) -> torch.device: ...

    def sum(self, values: Tensor) -> Tensor: ...

    def max(self, values: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class World:
    """Every rank of torch.distributed, or a lone process."""

    device: torch.device
    world_size: int = 1

    @classmethod
    def around(cls, device: torch.device) -> "World":
        """For a model on `device`."""
        if device.type == "mps":  # it has no float64
            device = torch.device("cpu")
        if not dist.is_initialized():
            return cls(device)
        if device.type == "cpu" and dist.get_backend() == "nccl":  # the weights are offloaded
            device = torch.device("cuda", torch.cuda.current_device())
        return cls(device, dist.get_world_size())

    def sum(self, values: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def max(self, values: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return values
