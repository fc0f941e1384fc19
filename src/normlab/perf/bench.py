"""A config timed against transformers, and against itself with one setting changed."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import torch

from normlab.configs.loading import with_changes
from normlab.configs.placements import PLACEMENTS
from normlab.configs.schema import RunConfig
from normlab.perf.contenders import Contender, race, started, train_normlab, train_transformers
from normlab.runs.folder import RunFolder
from normlab.runs.writer import hardware, versions
from normlab.training.compiling import pays_on_a_cpu
from normlab.training.costs import GPUS, flops_per_token, gpu_named
from normlab.util.console import Table, counted, number
from normlab.util.devices import DTYPES, pick_device
from normlab.util.errors import InputError
from normlab.util.files import Json

log = logging.getLogger(__name__)

HEADLINE_FACTOR = 4  # the comparison with transformers runs this much longer than the others
_DESIGNS = (("model.norm", "dyt"), ("model.norm", "derf"), ("model.attention_gate", True), ("optim.qk_clip", 100.0))
_METADATA_KEYS = ("params", "device", "precision", "zero_stage", "compiled", "threads", "micro_batch_size")


@dataclass(frozen=True)
class Timing:
    architecture: str | None  # of a transformers model
    tokens_per_s: float
    step_s: float
    peak_memory_mb: float
    steps: int
    share_of_peak: float | None

    def cells(self) -> list[str]:
        return [
            self.architecture or "normlab",
            number(self.tokens_per_s, ",.0f"),
            number(self.step_s, ".4f"),
            number(self.peak_memory_mb, ",.0f"),
            number(self.share_of_peak, ".0%"),
            str(self.steps),
        ]


@dataclass(frozen=True)
class SettingCost:
    """Of changing one setting."""

    key: str
    value: object
    step_time_ratio: float | None = None
    peak_memory_mb: float | None = None
    error: str | None = None

    def cells(self) -> list[str]:
        return [f"{self.key}={self.value}", number(self.step_time_ratio, ".2f"), number(self.peak_memory_mb, ",.0f")]


@dataclass(frozen=True)
class Benchmark:
    params: int
    device: str
    precision: str
    zero_stage: int
    compiled: bool
    threads: int
    micro_batch_size: int
    transformers: Timing | None
    costs: list[SettingCost]
    speedup: float | None
    speedup_range: list[float] | None  # the lowest and the highest of single turns
    normlab: Timing
    peak_flops: float | None
    hardware: Json
    versions: Json

    def as_json(self) -> Json:
        """Keys that only some entries have are left out of the others."""
        optional = ("architecture", "error", "speedup", "speedup_range")

        def present(pairs: list[tuple[str, object]]) -> Json:
            return {key: value for key, value in pairs if value is not None or key not in optional}

        return asdict(self, dict_factory=present)

    def as_text(self) -> str:
        headline = (
            f"{self.params:,} parameters on {self.hardware['gpu'] or self.hardware['cpu']}: {self.precision}, "
            f"ZeRO {self.zero_stage}, {counted(self.threads, 'thread')}{', compiled' if self.compiled else ''}"
        )
        header = ["", "tokens/s", "s a step", "peak MB", "of the matmul peak", "steps timed"]
        parts = [
            headline,
            Table(header, [side.cells() for side in (self.normlab, self.transformers) if side]).as_text(),
        ]
        if self.speedup_range:
            low, high = self.speedup_range
            parts.append(
                f"normlab runs at {self.speedup:.2f} times its speed; single turns gave {low:.2f} to {high:.2f}."
            )
        if self.costs:
            rows = [cost.cells() for cost in self.costs]
            parts.append(Table(["with", "step time, relative", "peak MB"], rows).as_text())
        return "\n\n".join(parts)


def benchmark(config: RunConfig, parts: Sequence[str], seconds: float, scratch: Path) -> Benchmark:
    endless: Json = {
        "train.steps": 10**9,
        "train.phases": [],
        "train.eval_every": 0,
        "checkpoint.every": 0,
        "train.max_minutes": None,
    }
    quiet = {"monitor.first_steps": 1, "monitor.profile_steps": [], "train.prune": False, "train.start_from": None}
    if config.train.compile == "auto" and pick_device(0).type == "cpu" and not pays_on_a_cpu(config):
        endless["train.compile"] = False  # as in the run itself, which is not endless
    config = _changed(config, endless | quiet, scratch / "normlab")
    with started(train_normlab, config) as ours:
        summary = RunFolder(Path(config.out_dir)).summary()
        peak = _peak_flops(summary)
        flops = flops_per_token(config.model, summary["vocab_size"])

        def timing(contender: Contender, architecture: str | None = None) -> Timing:
            step_s = fmean(contender.step_seconds)
            tokens_per_s = config.batch_tokens / step_s
            steps = len(contender.step_seconds) * contender.steps_per_turn
            share_of_peak = tokens_per_s * flops / peak if peak else None
            return Timing(architecture, tokens_per_s, step_s, contender.peak_memory_mb, steps, share_of_peak)

        transformers = speedup = speedup_range = None
        if "transformers" in parts:
            same = {f"train.{key}": summary[key] for key in ("precision", "threads")}
            with started(train_transformers, _changed(config, same, scratch / "transformers")) as theirs:
                race([ours, theirs], HEADLINE_FACTOR * seconds)
            transformers = timing(theirs, (scratch / "transformers.class").read_text())
            speedup = fmean(theirs.step_seconds) / fmean(ours.step_seconds)
            by_turn = [t / o for o, t in zip(ours.step_seconds, theirs.step_seconds, strict=True)]
            speedup_range = [min(by_turn), max(by_turn)]
        else:
            race([ours], HEADLINE_FACTOR * seconds)
        normlab = timing(ours)
        costs = [
            _cost(ours, config, key, value, seconds, scratch / str(number))
            for number, (key, value) in enumerate(_variations(config, summary, parts))
        ]
    return Benchmark(
        **{key: summary[key] for key in _METADATA_KEYS},
        transformers=transformers,
        costs=costs,
        speedup=speedup,
        speedup_range=speedup_range,
        normlab=normlab,
        peak_flops=peak,
        hardware=hardware(summary["device"]),
        versions=versions(),
    )


def _cost(ours: Contender, config: RunConfig, key: str, value: object, seconds: float, folder: Path) -> SettingCost:
    try:
        with started(train_normlab, _changed(config, {key: value}, folder)) as other:
            race([ours, other], seconds)
    except InputError as error:
        log.warning(f"{key}={value} was not timed: {error}")
        return SettingCost(key, value, error=str(error))
    ratio = fmean(other.step_seconds) / fmean(ours.step_seconds)
    log.info(f"{key}={value}: {ratio:.2f} times the step time")
    return SettingCost(key, value, ratio, other.peak_memory_mb)


def _changed(config: RunConfig, changes: Json, folder: Path) -> RunConfig:
    return with_changes(config, changes | {"out_dir": str(folder)})


def _variations(config: RunConfig, summary: Json, parts: Sequence[str]) -> Iterator[tuple[str, object]]:
    axes: dict[str, tuple[str, Sequence, object]] = {
        "placement": ("model.placement", list(PLACEMENTS), config.model.placement),
        "norm": ("model.norm", ("rmsnorm", "layernorm"), config.model.norm),
        "zero": ("train.zero_stage", range(4), summary["zero_stage"]),
        "monitor": ("monitor.every", (0, 1), config.monitor.every),
    }
    for key, values, own in (axes[part] for part in parts if part in axes):
        yield from ((key, value) for value in values if value != own)
    if "design" in parts:
        yield from _DESIGNS


def _peak_flops(summary: Json) -> float | None:
    """A GPU's is its data sheet's, in 16 bits. A CPU's is the best of some large matrix products."""
    if summary["device"] == "cuda":
        name = gpu_named(torch.cuda.get_device_name())
        return GPUS[name].tflops * 1e12 if name and summary["precision"] != "fp32" else None
    torch.set_num_threads(summary["threads"])
    best = 0.0
    for size in (256, 512, 1024):
        matrix, until = torch.randn(size, size).to(DTYPES[summary["precision"]]), time.perf_counter() + 0.3
        while (start := time.perf_counter()) < until:
            matrix @ matrix
            best = max(best, 2 * size**3 / (time.perf_counter() - start))
    return best
