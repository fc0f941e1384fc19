"""normlab's own run folders, which know more than their losses."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from normlab.common.errors import InputError
from normlab.common.storage import read_json
from normlab.configs.parsing import read_mapping
from normlab.data.files import SourceFile
from normlab.runs.curve import Curve
from normlab.runs.logs.json_files import read_json_lines
from normlab.runs.logs.series import Log, surviving
from normlab.runs.logs.tables import ABSENT, Table

SUMMARY_FILE = "summary.json"
METRICS_FILE = "metrics.jsonl"
SWEEP_FILE = "sweep.json"
NEWEST_FORMAT = 1
_COLUMNS = ["step", "loss", "batch_unigram_loss", "skipped"]


def has_own_file(folder: Path, name: str) -> bool:
    """Other trainers also write a summary.json. A damaged one counts as ours, so that it is reported."""
    try:
        content = json.loads((folder / name).read_bytes())
    except FileNotFoundError:
        return False
    except ValueError:
        return True
    return isinstance(content, dict) and "format_version" in content


def runs_of_sweep(folder: Path) -> list[Path]:
    """Those of its present grid that have started."""
    paths = [folder / name for name in read_json(folder / SWEEP_FILE, NEWEST_FORMAT)["runs"]]
    return [path for path in paths if (path / SUMMARY_FILE).is_file()]


def read_run_folder(folder: Path) -> Log:
    summary = read_json(folder / SUMMARY_FILE, NEWEST_FORMAT)
    curve = replace(
        _read_metrics(folder / METRICS_FILE),
        unigram_loss=summary.get("unigram_loss"),
        bigram_loss=summary.get("bigram_loss"),
        warmup_steps=_warmup_steps(folder),
    )
    if summary.get("steps") and not len(curve.steps):
        raise InputError(f"{folder / METRICS_FILE} is missing or empty. Restore it from a copy of the folder.")
    status = summary.get("status")
    if status not in ("finished", "pruned"):
        return Log(str(folder), "loss", curve, [f"Its status is {status}: the verdict is on its steps so far."])
    val_loss = summary.get("val_loss")
    # Strict JSON has null both for a loss that was not finite and for one that was never measured.
    if val_loss is None and summary.get("verdict") == "diverged":
        val_loss = math.nan
    return Log(str(folder), "loss", replace(curve, val_loss=val_loss))


def _read_metrics(path: Path) -> Curve:
    table = Table(str(path), [], {})
    if path.is_file():
        with SourceFile.local(path).open_text(None) as file:
            table = read_json_lines(file, str(path), lambda keys: _COLUMNS)
    if not table.columns:
        return Curve(np.empty(0, np.int64), np.empty(0))
    steps, has_step = table.numbers("step")
    losses, has_loss = table.numbers("loss")
    batch_unigram_losses, _ = table.numbers("batch_unigram_loss")
    is_skipped = np.array([reason not in (ABSENT, None, "loss_scale") for reason in table.columns["skipped"]])
    rows = np.flatnonzero(has_step & has_loss)
    rows = rows[surviving(steps[rows])] if len(rows) else rows
    kept_steps = steps[rows].astype(np.int64)
    return Curve(kept_steps, losses[rows], batch_unigram_losses[rows], kept_steps[is_skipped[rows]].tolist())


def _warmup_steps(folder: Path) -> int:
    """Read without the schema, since a verdict needs no other key."""
    path = folder / "config.yaml"
    return int(read_mapping(path).get("schedule", {}).get("warmup_steps", 0)) if path.is_file() else 0
