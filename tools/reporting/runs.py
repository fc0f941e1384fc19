"""Run folders, read into what a report needs."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from normlab.configs.errors import InputError
from normlab.configs.loading import flatten
from normlab.configs.schema import RunConfig
from normlab.configs.storage import Json, read_json
from normlab.training.history import History
from normlab.training.run_folder import RunFolder

SWEEP_FILE = "sweep.json"
SWEEP_VERSION = 1
REPORT_FILE = "report.json"
REPORT_VERSION = 1
RATE, WARMUP, SEED = "optim.lr", "schedule.warmup_steps", "train.seed"


@dataclass(eq=False)
class Run:
    name: str
    path: Path
    config: RunConfig
    summary: Json
    history: History

    @classmethod
    def read(cls, folder: RunFolder, name: str) -> "Run":
        summary = folder.summary()
        history = History(summary.get("unigram_loss") or math.nan, folder.metrics())
        return cls(name, folder.path, folder.config(), summary, history)

    @cached_property
    def settings(self) -> Json:
        """Every setting by its dotted key."""
        return flatten(self.config.model_dump(mode="json", exclude={"out_dir"}))

    @property
    def is_done(self) -> bool:
        return self.summary["status"] in ("finished", "pruned")

    @property
    def outcome(self) -> str:
        return (self.summary["verdict"] or "undecided") if self.is_done else self.summary["status"]

    @property
    def has_learned(self) -> bool:
        return self.outcome in ("stable", "spiky")

    @cached_property
    def initial_loss(self) -> float:
        """Where even the first loss was not finite, that of a uniform guess."""
        first = self.history.losses[0] if len(self.history) else math.nan
        return float(first) if math.isfinite(first) else math.log(self.summary.get("vocab_size", 2))

    @property
    def score(self) -> float:
        """The validation loss. A diverged run scores its initial loss, so that it weighs on every mean."""
        return self.initial_loss if self.outcome == "diverged" else self.summary["val_loss"]

    @property
    def gain(self) -> float:
        return self.history.unigram_loss - self.score


@dataclass
class Found:
    runs: list[Run]
    grid_keys: list[str]
    not_started: int
    is_searched: bool = False


def find_runs(paths: Sequence[str | Path]) -> Found:
    """The runs at or below each path. Of a sweep, those of its present grid."""
    folders: dict[Path, RunFolder] = {}
    sweeps: list[Json] = []
    for path in (Path(path).expanduser() for path in paths):
        below = _folders_below(path, sweeps)
        if not any(folder.exists() for folder in below):
            raise InputError(f"There is no run in {path}. Give a run's out_dir, a sweep, or a folder of runs.")
        folders |= {folder.path.resolve(): folder for folder in below}
    root = os.path.commonpath([path.parent for path in folders])
    runs = [
        Run.read(folder, str(path.relative_to(root))) for path, folder in folders.items() if folder.config_path.exists()
    ]
    keys = list(dict.fromkeys(key for sweep in sweeps for key in sweep["keys"]))
    return Found(runs, keys, len(folders) - len(runs), any(sweep.get("search") for sweep in sweeps))


def _folders_below(path: Path, sweeps: list[Json]) -> list[RunFolder]:
    found = []
    for parent, children, files in os.walk(path):
        children.sort()
        if SWEEP_FILE in files:
            sweep = read_json(Path(parent, SWEEP_FILE), SWEEP_VERSION)
            found += [RunFolder(Path(parent, name)) for name in sweep["runs"]]
            sweeps.append(sweep)
            children.clear()
        elif RunFolder(Path(parent)).exists():
            found.append(RunFolder(Path(parent)))
            children.clear()
    return found
