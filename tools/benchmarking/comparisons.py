"""A config against transformers, and against itself with one setting changed."""

import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

import torch

from normlab.configs.errors import InputError
from normlab.configs.loading import with_changes
from normlab.configs.placements import PLACEMENTS
from normlab.configs.schema import RunConfig
from normlab.configs.storage import Json
from normlab.tools.benchmarking.trainers import train_normlab, train_transformers
from normlab.tools.benchmarking.turns import Contender, race, started
from normlab.training.costs import GPUS, flops_per_token, gpu_named
from normlab.training.hardware import DTYPES
from normlab.training.provenance import hardware, versions
from normlab.training.run_folder import RunFolder

log = logging.getLogger(__name__)

HEADLINE_FACTOR = 4  # the comparison with transformers runs this much longer than the others
_FACTS = ("params", "device", "precision", "zero_stage", "compiled", "threads", "micro_batch_size")


def benchmark(config: RunConfig, parts: Sequence[str], seconds: float, scratch: Path) -> Json:
    endless = {"train.steps": 10**9, "train.eval_every": 0, "checkpoint.every": 0, "train.max_minutes": None}
    quiet = {"monitor.first_steps": 1, "monitor.profile_steps": [], "train.prune": False, "train.start_from": None}
    config = _changed(config, endless | quiet, scratch / "normlab")
    tokens = config.train.batch_size * config.model.seq_len

    def figures(contender: Contender) -> Json:
        step_s = fmean(contender.step_seconds)
        steps = len(contender.step_seconds) * contender.steps_per_turn
        return {
            "tokens_per_s": tokens / step_s,
            "step_s": step_s,
            "peak_memory_mb": contender.peak_memory_mb,
            "steps": steps,
        }

    with started(train_normlab, config) as ours:
        summary = RunFolder(Path(config.out_dir)).summary()
        result: Json = {key: summary[key] for key in _FACTS} | {"transformers": None, "costs": []}
        if "transformers" in parts:
            same = {f"train.{key}": summary[key] for key in ("precision", "threads")}
            with started(train_transformers, _changed(config, same, scratch / "transformers")) as theirs:
                race([ours, theirs], HEADLINE_FACTOR * seconds)
            speedups = [t / o for o, t in zip(ours.step_seconds, theirs.step_seconds, strict=True)]
            result["transformers"] = {"architecture": (scratch / "transformers.class").read_text(), **figures(theirs)}
            result["speedup"] = fmean(theirs.step_seconds) / fmean(ours.step_seconds)
            result["speedup_range"] = [min(speedups), max(speedups)]
        else:
            race([ours], HEADLINE_FACTOR * seconds)
        result["normlab"] = figures(ours)
        for number, (key, value) in enumerate(_variations(config, summary, parts)):
            result["costs"].append({"key": key, "value": value})
            try:
                with started(train_normlab, _changed(config, {key: value}, scratch / str(number))) as other:
                    race([ours, other], seconds)
                ratio = fmean(other.step_seconds) / fmean(ours.step_seconds)
                result["costs"][-1] |= {"step_time_ratio": ratio, "peak_memory_mb": other.peak_memory_mb}
                log.info(f"{key}={value}: {ratio:.2f} times the step time")
            except InputError as error:
                result["costs"][-1] |= {"step_time_ratio": None, "peak_memory_mb": None, "error": str(error)}
                log.warning(f"{key}={value} was not timed: {error}")
    peak, flops = _peak_flops(summary), flops_per_token(config.model, summary["vocab_size"])
    for side in filter(None, (result["normlab"], result["transformers"])):
        side["share_of_peak"] = peak and side["tokens_per_s"] * flops / peak
    return result | {"peak_flops": peak, "hardware": hardware(summary["device"]), "versions": versions()}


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
