"""A sweep's folder: which run folder belongs to which cell, and running those that are not done."""

import hashlib
import logging
import re
import signal
from pathlib import Path

from normlab.configs.command import progress_bar
from normlab.configs.errors import EXIT_RESUMABLE, InputError
from normlab.configs.locking import sole_writer
from normlab.configs.schema import DataConfig, RunConfig
from normlab.configs.storage import write_json
from normlab.configs.study import Cell, Study
from normlab.data.corpus import Corpus, open_corpus
from normlab.tools.reporting.runs import SWEEP_FILE, SWEEP_VERSION
from normlab.tools.sweeping.pool import LOG_FILE, Attempt, Pool
from normlab.training.preflight import preflight
from normlab.training.run_folder import RunFolder

log = logging.getLogger(__name__)


def place_runs(study: Study, out: Path) -> list[RunConfig]:
    """Each cell's config with its out_dir, checked, and with its data prepared.

    A run is found again by its config, not its name, so it is still found when the grid gains a key.
    """
    if RunFolder(out).exists():
        raise InputError(f"{out} is a run folder. Give the sweep a folder of its own.")
    folders = [RunFolder(path.parent) for path in sorted(out.glob("runs/*/config.yaml"))]
    known = {_identity(folder.config()): folder.path for folder in folders if folder.exists()}
    configs, corpora = [], {}

    def open_once(data: DataConfig) -> Corpus:
        if (key := data.model_dump_json()) not in corpora:
            corpora[key] = open_corpus(data)
        return corpora[key]

    for cell in study.cells:
        path = known.get(_identity(cell.config)) or out / "runs" / _name(cell)
        configs.append(cell.config.model_copy(update={"out_dir": str(path)}))
        preflight(configs[-1], study.ranks, open_once)
    return configs


def unfinished(configs: list[RunConfig]) -> list[RunConfig]:
    return [config for config in configs if not RunFolder(Path(config.out_dir)).is_done()]


def list_runs(study: Study, configs: list[RunConfig], out: Path) -> None:
    runs = [str(Path(config.out_dir).relative_to(out)) for config in configs]
    write_json(out / SWEEP_FILE, {"keys": study.keys, "runs": runs}, SWEEP_VERSION)


def run_sweep(study: Study, out: Path, jobs: int | None = None) -> list[RunConfig]:
    """Returns each cell's config, with its out_dir."""
    pool, configs = Pool(study.ranks, jobs), place_runs(study, out)
    with sole_writer(out):
        list_runs(study, configs, out)
        todo = unfinished(configs)
        log.info(f"{len(configs)} runs: {len(configs) - len(todo)} done, {len(todo)} to go, {pool.slots} at a time")
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as for Ctrl-C
        try:
            with progress_bar("sweep", total=len(todo), unit="run", disable=not todo) as bar:
                for attempt in pool.run_all(todo):
                    log.info(f"{Path(attempt.config.out_dir).name}: {_settle(attempt)}")
                    bar.update()
        finally:
            signal.signal(signal.SIGTERM, previous)
    return configs


def _settle(attempt: Attempt) -> str:
    """The run's outcome in a few words. A run that died without saying so is marked as crashed."""
    folder = RunFolder(Path(attempt.config.out_dir))
    summary = folder.summary() if folder.exists() else {"verdict": None, "steps": 0, "val_loss": None}
    if folder.is_done():
        loss = "" if summary["val_loss"] is None else f", {summary['val_loss']:.3f}"
        return f"{summary['verdict'] or 'no verdict'}{loss}"
    if attempt.status == EXIT_RESUMABLE:
        return "interrupted"
    error = summary.get("error") or last_words(attempt)
    folder.write_summary(summary | {"status": "crashed", "error": error})
    folder.write_config(attempt.config)
    return f"crashed: {error}"


def last_words(attempt: Attempt) -> str:
    if attempt.status < 0:
        return f"ended by {signal.Signals(-attempt.status).name}"
    lines = Path(attempt.config.out_dir, LOG_FILE).read_text(errors="replace").strip().splitlines()
    return lines[-1] if lines else f"exit status {attempt.status}"


def _identity(config: RunConfig) -> str:
    return config.model_dump_json(exclude={"out_dir"})


def _name(cell: Cell) -> str:
    parts = [f"{key.rpartition('.')[2]}={value}" for key, value in cell.settings.items()]
    readable = re.sub(r"[^\w.=,+-]+", "_", ",".join([*parts, f"seed={cell.config.train.seed}"]), flags=re.ASCII)
    return f"{readable[:160]}-{hashlib.sha256(_identity(cell.config).encode()).hexdigest()[:6]}"
