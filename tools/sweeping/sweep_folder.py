"""A sweep's folder: which run folder belongs to which cell, and running those that are not done."""

import hashlib
import logging
import re
import signal
from operator import attrgetter
from pathlib import Path

from normlab.configs.command import progress_bar
from normlab.configs.errors import EXIT_RESUMABLE, InputError
from normlab.configs.locking import sole_writer
from normlab.configs.schema import DataConfig, RunConfig
from normlab.configs.storage import read_json, write_json
from normlab.configs.study import Cell, Study
from normlab.data.corpus import Corpus, open_corpus
from normlab.tools.reporting.arms import grouped
from normlab.tools.reporting.runs import RATE, SWEEP_FILE, SWEEP_VERSION, Run
from normlab.tools.sweeping.pool import LOG_FILE, Attempt, Pool
from normlab.tools.sweeping.search import toward_largest_rate, toward_least_warmup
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


class Agenda:
    """Which of a study's runs are due: all that are not done, or those that its searches need next."""

    def __init__(self, study: Study, out: Path) -> None:
        if (out / SWEEP_FILE).is_file():
            read_json(out / SWEEP_FILE, SWEEP_VERSION)  # a newer format is refused, not overwritten
        self.study, self.out, self.configs = study, out, place_runs(study, out)
        self._read: dict[str, Run] = {}

    def due(self) -> list[RunConfig]:
        """It also lists the sweep's runs in its folder, whose lock the caller holds."""
        if key := self.study.search:
            pairs = zip(self.study.cells, self.configs, strict=True)
            searches = grouped(pairs, lambda pair: repr(pair[0].settings | {key: None}))
            due = [config for alike in searches for config in self._next_of([config for _, config in alike], key)]
            listed = [config for config in self.configs if config.out_dir in self._read] + due
        else:
            listed, due = self.configs, unfinished(self.configs)
        runs = [str(Path(config.out_dir).relative_to(self.out)) for config in listed]
        write_json(self.out / SWEEP_FILE, {"keys": self.study.keys, "search": key, "runs": runs}, SWEEP_VERSION)
        return due

    def _next_of(self, configs: list[RunConfig], key: str) -> list[RunConfig]:
        value_of = attrgetter(key)
        values, seeds = sorted(set(map(value_of, configs))), list(dict.fromkeys(each.train.seed for each in configs))
        trials = {(values.index(value_of(config)), config.train.seed): config for config in configs}
        for config in configs:
            if config.out_dir not in self._read and (folder := RunFolder(Path(config.out_dir))).is_done():
                self._read[config.out_dir] = Run.read(folder, folder.path.name)
        done = {trial: self._read[config.out_dir] for trial, config in trials.items() if config.out_dir in self._read}
        toward = toward_largest_rate if key == RATE else toward_least_warmup
        return [trials[trial] for trial in toward(len(values), seeds, done)]


def run_sweep(study: Study, out: Path, jobs: int | None = None) -> list[RunConfig]:
    """Returns each cell's config, with its out_dir."""
    pool, agenda, tried = Pool(study.ranks, jobs), Agenda(study, out), set()
    with sole_writer(out):
        count, todo = len(agenda.configs), agenda.due()
        news = f"searching along {study.search}" if study.search else f"{count - len(todo)} done, {len(todo)} to go"
        log.info(f"{count} runs: {news}, {pool.slots} at a time")
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as for Ctrl-C
        try:
            with progress_bar("sweep", total=None if study.search else len(todo), unit="run", disable=not todo) as bar:
                while todo:
                    # Largest first, so that no core waits long for the end of a search's round.
                    for attempt in pool.run_all(sorted(todo, key=_size, reverse=True) if study.search else todo, count):
                        log.info(f"{Path(attempt.config.out_dir).name}: {_settle(attempt)}")
                        tried.add(attempt.config.out_dir)
                        bar.update()
                    todo = [config for config in agenda.due() if config.out_dir not in tried]
        finally:
            signal.signal(signal.SIGTERM, previous)
    return agenda.configs


def _size(config: RunConfig) -> int:
    return config.train.steps * config.model.n_layer * config.model.d_model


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
