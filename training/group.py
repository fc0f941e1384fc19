"""The ranks of a job, and the few exchanges that normlab makes between them."""

import re
import socket
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from normlab.common.devices import pick_device
from normlab.common.errors import Interruption
from normlab.training.launch import Launch
from normlab.training.zero.distributed import init_deepspeed


@dataclass(frozen=True)
class Group:
    rank: int
    world_size: int
    device: torch.device

    @classmethod
    @contextmanager
    def joined(cls, launch: Launch) -> Iterator["Group"]:
        launch.export()
        device = pick_device(launch.local_rank)
        if not dist.is_initialized():
            backend = "nccl" if device.type == "cuda" else "gloo"
            device_id = device if device.type == "cuda" else None
            # A lone rank needs no port, so any number of them can run side by side.
            store: dist.Store | None = dist.HashStore() if launch.world_size == 1 else None
            if launch.meeting_file:
                store = dist.FileStore(launch.meeting_file, launch.world_size)
            dist.init_process_group(
                backend, rank=launch.rank, world_size=launch.world_size, store=store, device_id=device_id
            )
        init_deepspeed(device)
        try:
            yield cls(launch.rank, launch.world_size, device)
        except RuntimeError as error:
            if not (isinstance(error, dist.DistError) or "gloo/transport" in str(error)):
                raise
            reason = re.sub(r"^\[.*?\] ", "", str(error)).split(". ")[0].splitlines()[0]
            raise Interruption(
                f"Rank {launch.rank} lost another rank ({reason}). The same command resumes from the last checkpoint."
            ) from None
        if launch.world_size > 1:
            dist.destroy_process_group()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def max(self, values: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return values

    def gather(self, value: int) -> list[int]:
        """Every rank's `value`, on every rank. Also a barrier."""
        values = torch.zeros(self.world_size, dtype=torch.int64, device=self.device)
        values[self.rank] = value
        return self.sum(values).tolist()

    def barrier(self) -> None:
        self.gather(0)

    def ranks_on_this_host(self) -> int:
        host = zlib.crc32(socket.gethostname().encode())
        return self.gather(host).count(host)
