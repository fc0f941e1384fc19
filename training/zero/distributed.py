"""Telling DeepSpeed about the process group."""

import os
import warnings

import torch


def init_deepspeed(device: torch.device) -> None:
    """Once torch's process group exists."""
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    import deepspeed

    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")  # names that DeepSpeed still uses
    # DeepSpeed would probe every op, only to build a shared-memory extension: 40 s and a C++ compiler, for nothing.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    deepspeed.init_distributed(verbose=False)
