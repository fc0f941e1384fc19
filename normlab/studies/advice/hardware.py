"""What runs take from a budget, by assumed speeds. `advise` corrects them by the runs that it has timed."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from normlab.common.cores import usable_cores
from normlab.common.errors import InputError
from normlab.configs.schema import ModelConfig, RunConfig
from normlab.studies.advice.budget import Budget
from normlab.studies.sweep.gpus import visible_gpus
from normlab.training.compiling import pays_on_a_cpu
from normlab.training.costs import DEFAULT_GPU, GPUS, flops_per_token, gpu_named, spelled_as_listed

log = logging.getLogger(__name__)

UNKNOWN_GPU = "A100"
GPU_MFU = 0.3  # small models reach less than large ones


@dataclass(frozen=True)
class Speed:
    """Of one rank."""

    flops: float
    block_s: float  # in each step, whatever the block's size
    start_s: float
    compiling_s: float = 0  # on a CPU, once for each shape and placement
    compiled_share: float = 1  # of a step's time


CPU_CORE = Speed(flops=30e9, block_s=4e-3, start_s=3, compiling_s=45, compiled_share=0.7)


@dataclass(frozen=True)
class Hardware:
    name: str
    speed: Speed
    vocab_size: int
    ranks: int  # of a run
    lanes: int  # runs that make full speed side by side
    charge: float  # the budget's seconds for each second on the clock

    def run_seconds(self, config: RunConfig) -> float:
        """On the clock, without compiling."""
        model, train = config.model, config.train
        token_s = _flops_per_token(model.model_dump_json(), self.vocab_size) / self.speed.flops / self.ranks
        step_s = self.speed.block_s * model.n_layer + token_s * train.batch_size * model.seq_len
        if self._compiles(config):
            step_s *= self.speed.compiled_share
        return self.speed.start_s + train.steps * step_s + token_s * train.eval_tokens / 3

    def compiling_seconds(self, config: RunConfig) -> float:
        return self.speed.compiling_s if self._compiles(config) else 0

    def cost(self, seconds: Sequence[float]) -> float:
        """Of runs that take so long, and are started in this order."""
        lanes = [0.0] * self.lanes
        for each in seconds:
            lanes[lanes.index(min(lanes))] += each
        return self.charge * max(lanes)

    def share(self, seconds: float) -> float:
        """The cost of that much running, where there is enough to keep every lane busy."""
        return self.charge * seconds / self.lanes

    def _compiles(self, config: RunConfig) -> bool:
        return pays_on_a_cpu(config) if config.train.compile == "auto" else bool(config.train.compile)


def find_hardware(
    budget: Budget, vocab_size: int, gpu: str | None, ranks: int, jobs: int | None, is_elsewhere: bool
) -> Hardware:
    """`is_elsewhere` says that the runs will not be made by this process, so it needs no GPU of its own."""
    cards = len(visible_gpus())
    if budget.counts_gpus and is_elsewhere:
        name = _gpu_name(gpu, cards)
        return Hardware(f"{name} GPUs", _gpu_speed(name), vocab_size, ranks, lanes=1, charge=ranks)
    if cards:
        name = _gpu_name(gpu, cards)
        lanes = max(min(cards // ranks, jobs or cards), 1)
        charge = cards if budget.counts_gpus else 1
        return Hardware(f"{cards} {name} GPU(s)", _gpu_speed(name), vocab_size, ranks, lanes, charge)
    if budget.counts_gpus or gpu:
        raise InputError("This machine has no GPU. Give GPU-hours with --slurm or --dry-run, or a time without --gpu.")
    lanes = max(min(usable_cores() // ranks, jobs or usable_cores()), 1)
    return Hardware(f"{lanes * ranks} CPU core(s)", CPU_CORE, vocab_size, ranks, lanes, charge=1)


def _gpu_name(given: str | None, cards: int) -> str:
    if given or not cards:
        return spelled_as_listed(given or DEFAULT_GPU)
    import torch

    card = torch.cuda.get_device_name()
    if name := gpu_named(card):
        return name
    log.warning(f"There is no data sheet for {card}, so the plan starts from an {UNKNOWN_GPU}'s. --gpu names another.")
    return UNKNOWN_GPU


def _gpu_speed(name: str) -> Speed:
    """A GPU run nearly always compiles, so that is part of its start and its speed."""
    return Speed(flops=GPU_MFU * GPUS[name].tflops * 1e12, block_s=5e-4, start_s=40)


@functools.cache
def _flops_per_token(model_json: str, vocab_size: int) -> int:
    return flops_per_token(ModelConfig.model_validate_json(model_json).without_plugins(), vocab_size)
