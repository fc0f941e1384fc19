"""Run folders, read into what a report needs."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from normlab.configs.errors import InputError
from normlab.configs.schema import RunConfig
from normlab.configs.storage import Json
from normlab.training.run_folder import RunFolder
from normlab.training.verdict import History

log = logging.getLogger(__name__)


@dataclass
class Run:
    name: str
    folder: RunFolder
    config: RunConfig
    summary: Json
    history: History
    monitored: list[Json]  # the rows that have per-layer measures

    @classmethod
    def read(cls, folder: RunFolder, name: str) -> "Run":
        history, monitored = History(), []
        for row in folder.metrics():
            history.add(row)
            if "layer_grad_norm" in row:
                monitored.append(row)
        return cls(name, folder, folder.config(), folder.summary(), history, monitored)

    @property
    def outcome(self) -> str:
        return self.summary["verdict"] or (
            "undecided" if self.summary["status"] == "finished" else self.summary["status"]
        )

    def layers(self, key: str) -> np.ndarray:
        """A measure as (monitored step, layer), with NaN where it was not finite."""
        return np.array([row[key] for row in self.monitored], float).reshape(-1, self.config.model.n_layer)

    def figure(self, key: str, step_index: int, layer: int) -> float:
        return float(self.layers(key)[step_index, layer]) if self.monitored else math.nan


def find_runs(paths: Sequence[str | Path]) -> list[Run]:
    """The runs at or below each path."""
    folders: dict[Path, RunFolder] = {}
    for path in map(Path, paths):
        found = _run_folders(path.expanduser())
        if not found:
            raise InputError(f"There is no run in {path}. Give a run's out_dir, or a folder of runs.")
        folders |= {folder.path.resolve(): folder for folder in found}
    root = os.path.commonpath([path.parent for path in folders])
    return [Run.read(folder, str(path.relative_to(root))) for path, folder in folders.items()]


def _run_folders(path: Path) -> list[RunFolder]:
    found = []
    for parent, children, _ in os.walk(path):
        folder = RunFolder(Path(parent))
        if folder.exists():
            found.append(folder)
            children.clear()
        children.sort()
    return found
