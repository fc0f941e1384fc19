"""What `auto` means on the hardware at hand."""

import logging
from dataclasses import dataclass

import psutil
import torch

from normlab.common.cores import requested_threads, usable_cores
from normlab.common.devices import is_native
from normlab.common.errors import InputError
from normlab.common.memory import keep_freed_memory
from normlab.configs.schema import RunConfig

log = logging.getLogger(__name__)

CPU_BF16_MIN_WIDTH = 256  # in narrower models the matrix products are too small a part to repay the casts


@dataclass(frozen=True)
class Setup:
    device: torch.device
    precision: str
    zero_stage: int
    compile: bool
    threads: int


def choose_precision(config: RunConfig, device: torch.device) -> str:
    precision = config.requested_precision or "auto"
    if precision == "auto" and device.type == "cuda":
        return "bf16" if is_native("bf16", device) else "fp16"
    if precision == "auto":
        return "bf16" if is_native("bf16", device) and config.model.d_model >= CPU_BF16_MIN_WIDTH else "fp32"
    if not is_native(precision, device):
        log.warning(f"This hardware only emulates {precision}, which is much slower than fp32.")
    return precision


def choose_setup(config: RunConfig, device: torch.device, params: int, world_size: int, host_ranks: int) -> Setup:
    train = config.train
    on_gpu = device.type == "cuda"
    precision = choose_precision(config, device)
    memory = torch.cuda.mem_get_info(device)[1] if on_gpu else psutil.virtual_memory().total // host_ranks
    stage = config.requested_stage
    if stage is None:
        stage = lowest_stage_that_fits(config, params, world_size, memory, on_gpu)
    # Half of the state is weights and gradients, which every optimizer needs.
    needed = state_bytes(params, stage, world_size)
    if needed / 2 > memory and not (on_gpu and config.offloads("optimizer")):
        raise InputError(
            f"{params:,} parameters need {needed / 1e9:,.0f} GB a rank under ZeRO {stage}, and there are "
            f"{memory / 1e9:,.0f}. Use more ranks, a higher train.zero_stage or a smaller model; see `normlab plan`."
        )

    # A compiled block keeps its gathered weights for the backward pass, which undoes ZeRO 3.
    compiled = on_gpu and stage < 3 if train.compile == "auto" else bool(train.compile)

    if train.threads != "auto":
        threads = train.threads
    elif requested := requested_threads():
        threads = requested
    else:  # ranks that each take every core run over ten times slower
        threads = max(min(usable_cores() // host_ranks, torch.get_num_threads()), 1)
    return Setup(device, precision, stage, compiled, threads)


def apply_setup(config: RunConfig, setup: Setup, micro_batch_size: int) -> None:
    """The settings that are the whole process's."""
    torch.set_num_threads(setup.threads)
    if setup.device.type == "cuda":
        torch.set_float32_matmul_precision("high" if config.train.tf32 else "highest")
    else:
        model = config.model
        keep_freed_memory(4 * micro_batch_size * model.seq_len * model.d_model * model.n_layer)


def state_bytes(params: int, stage: int, world_size: int) -> float:
    """A rank's fp32 weights, gradients and Adam moments, and from stage 1 its shard of DeepSpeed's master copy."""
    whole, sharded = {0: (16, 0), 1: (8, 12), 2: (4, 16), 3: (0, 20)}[stage]
    return params * (whole + sharded / world_size)


def lowest_stage_that_fits(config: RunConfig, params: int, world_size: int, memory: int, on_gpu: bool) -> int:
    """Lower stages exchange less, so take the first that leaves half of the memory to activations."""
    if config.offloads("param"):
        return 3
    if world_size == 1:
        return 2 if config.offloads("optimizer") else 0
    # Stage 0 exchanges gradients only after the backward pass; on GPUs the others overlap the two.
    stages = range(1 if on_gpu or config.offloads("optimizer") else 0, 3)
    return next((stage for stage in stages if state_bytes(params, stage, world_size) <= memory / 2), 3)
