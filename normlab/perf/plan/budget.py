"""A config's size, cost and memory on some hardware, and a layout that fits it."""

import itertools
from dataclasses import dataclass

import psutil
import torch

from normlab.configs.schema import RunConfig
from normlab.perf.plan.records import Fit, Plan
from normlab.training.costs import DEFAULT_GPU, GPUS, flops_per_token, gpu_named
from normlab.training.footprint import USABLE_SHARE, Footprint, has_bf16_weights
from normlab.training.hardware import choose_precision
from normlab.training.optim.trial import traits_of
from normlab.training.preflight import choose_micro_batch_size
from normlab.training.traffic import bytes_per_step

GPUS_PER_NODE = 8
LINK_GB_PER_S = {"node": 200.0, "cluster": 50.0}  # assumed, for what a GPU sends: NVLink, and 400 Gb/s of InfiniBand


@dataclass(frozen=True)
class Target:
    name: str
    device: str
    ranks: int
    memory_bytes: float
    peak_flops: float | None

    @classmethod
    def of(cls, name: str | None, ranks: int | None) -> "Target":
        """Unless it is named, the hardware at hand; or, where GPUs are asked for and there is none, an H100."""
        if name is None and torch.cuda.is_available():
            card = torch.cuda.get_device_properties()
            known = gpu_named(card.name)
            peak = GPUS[known].tflops * 1e12 if known else None
            return cls(card.name, "cuda", ranks or torch.cuda.device_count(), card.total_memory, peak)
        if name == "cpu" or not (name or ranks):
            return cls("cpu", "cpu", ranks or 1, psutil.virtual_memory().total / (ranks or 1), None)
        gpu = GPUS[name or DEFAULT_GPU]
        return cls(name or DEFAULT_GPU, "cuda", ranks or 1, gpu.memory_gb * 1e9, gpu.tflops * 1e12)


def budget(config: RunConfig, vocab_size: int, target: Target, mfu: float, link_gb_per_s: float | None = None) -> Plan:
    train = config.train
    micro_batch_size = choose_micro_batch_size(config, target.ranks)
    is_elsewhere = target.device == "cuda" and config.requested_precision is None
    precision = "bf16" if is_elsewhere else choose_precision(config, torch.device(target.device))
    footprint = Footprint(config, vocab_size, target.device, precision, target.ranks)
    tokens = config.tokens
    flops = tokens * flops_per_token(config.model, vocab_size)
    gpu_hours = flops / (target.peak_flops * mfu) / 3600 if target.peak_flops else None
    memory = target.memory_bytes
    once = {stage: footprint.exchanges_once(stage, micro_batch_size, memory) for stage in range(4)}
    recompute = train.activation_checkpointing
    by_stage = {stage: footprint.peak_bytes(stage, micro_batch_size, recompute, once[stage]) for stage in range(4)}
    stage = config.requested_stage
    if stage is None:
        stage = footprint.lowest_stage(micro_batch_size, memory)

    bf16_weights = has_bf16_weights(config, precision, stage)
    traffic = bytes_per_step(config, footprint.params, target.ranks, micro_batch_size, stage, bf16_weights, once[stage])
    link_gb_per_s = link_gb_per_s or LINK_GB_PER_S["node" if target.ranks <= GPUS_PER_NODE else "cluster"]
    traffic_hours = train.steps * traffic / (link_gb_per_s * 1e9) / 3600
    return Plan(
        params=footprint.params,
        vocab_size=vocab_size,
        tokens=tokens,
        flops=flops,
        checkpoint_gb=footprint.checkpoint_bytes / 1e9,
        hardware=target.name,
        gpus=target.ranks,
        memory_gb=target.memory_bytes / 1e9,
        precision=precision,
        mfu=mfu if gpu_hours else None,
        gpu_hours=gpu_hours,
        micro_batch_size=micro_batch_size,
        memory_gb_by_stage={str(stage): size / 1e9 for stage, size in by_stage.items()},
        fit=_fit(config, footprint, target),
        zero_stage=stage,
        exchanges_once=once[stage],
        traffic_gb_per_step=traffic / 1e9,
        link_gb_per_s=link_gb_per_s if gpu_hours else None,
        traffic_gpu_hours=traffic_hours * target.ranks if gpu_hours else None,
    )


def _fit(config: RunConfig, footprint: Footprint, target: Target) -> Fit | None:
    """The run as it is, if that fits. Else recomputing costs most, then ZeRO 3, then a small micro-batch."""
    own_size = choose_micro_batch_size(config, target.ranks)
    own_stage = config.requested_stage
    if own_stage is None:
        own_stage = footprint.lowest_stage(own_size, target.memory_bytes)
    train = config.train.model_copy(update={"micro_batch_size": None})
    unset = config.model_copy(update={"train": train, "deepspeed": {}})  # either may choose the micro-batch
    largest = choose_micro_batch_size(unset, target.ranks)
    share = config.train.batch_size // target.ranks
    sizes = [size for size in range(largest, 0, -1) if share % size == 0]
    if target.ranks == 1 or (config.optim.plugin_sha256 and not traits_of(config.optim).is_element_wise):
        stage_groups = [[0]]
    elif target.device == "cuda":
        stage_groups = [[1, 2], [3]]
    else:
        stage_groups = [[0, 1, 2], [3]]
    layouts = [(own_stage, own_size, config.train.activation_checkpointing)]
    for recompute, stages, size in itertools.product((False, True), stage_groups, sizes):
        layouts += [(stage, size, recompute) for stage in stages]
    for stage, size, recompute in layouts:
        needed = footprint.peak_bytes(
            stage, size, recompute, footprint.exchanges_once(stage, size, target.memory_bytes)
        )
        if needed <= USABLE_SHARE * target.memory_bytes:
            return Fit(stage, size, recompute, needed / 1e9)
    return None
