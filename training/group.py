"""The ranks of a job, and the few exchanges that normlab makes between them."""

import os
import re
import socket
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from normlab.configs.errors import Interruption
from normlab.training.hardware import pick_device
from normlab.training.launch import Launch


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
        os.environ.setdefault("DS_ACCELERATOR", device.type)
        import deepspeed

        warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")  # names that DeepSpeed still uses
        # DeepSpeed would probe every op, only to build a shared-memory extension: 40 s and a C++ compiler, for nothing.
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
        if not dist.is_initialized():
            backend, device_id = ("nccl", device) if device.type == "cuda" else ("gloo", None)
            # A lone rank needs no port, so any number of them can run side by side.
            store: dist.Store | None = dist.HashStore() if launch.world_size == 1 else None
            if launch.meeting_file:
                store = dist.FileStore(launch.meeting_file, launch.world_size)
            dist.init_process_group(
                backend, rank=launch.rank, world_size=launch.world_size, store=store, device_id=device_id
            )
        deepspeed.init_distributed(verbose=False)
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
