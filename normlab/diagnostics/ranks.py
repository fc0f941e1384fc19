"""The processes over which a measure is taken."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


class Ranks:
    world_size: int
    device: torch.device

    def sum(self, values: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def max(self, values: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return values


@dataclass(frozen=True)
class World(Ranks):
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
