"""A sweep: which of a study's runs are due, how long they will take, and running them."""

import logging
import signal
import statistics
import sys
import tempfile
from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta
from operator import attrgetter
from pathlib import Path

from normlab.configs.loading import flatten, with_changes
from normlab.configs.schema import RunConfig
from normlab.configs.study import Study
from normlab.data.corpus import Corpus
from normlab.runs.folder import RunFolder
from normlab.runs.records import NO_VERDICT
from normlab.runs.study_folder import SWEEP_FILE, SWEEP_VERSION, check_sweep_folder, claim_precision, sweep_output
from normlab.studies.comparisons import grouped
from normlab.studies.matching import Matching, match_runs
from normlab.studies.pool import LOG_FILE, Attempt, Pool
from normlab.studies.results import RATE, RunResult
from normlab.studies.results_table import ResultsTable
from normlab.studies.search import toward_largest_rate, toward_least_warmup
from normlab.training.costs import Speed
from normlab.training.preflight import lacks_task_scores
from normlab.util.console import progress_bar
from normlab.util.errors import EXIT_RESUMABLE, InputError, NewerFormat
from normlab.util.files import Json, read_json
from normlab.util.locks import sole_writer, working_in

log = logging.getLogger(__name__)

_BEFORE_STEP_1: Json = {
    "status": "interrupted",
    "verdict": None,
    "steps": 0,
    "val_loss": None,
    "attention_kernel": None,
}

PILOT_STEPS = 8


def unfinished(configs: list[RunConfig]) -> list[RunConfig]:
    return [config for config in configs if _status(Path(config.out_dir)) not in ("finished", "pruned")]


def every_run_crashed(out: Path) -> bool:
    """Of those that were started: a search starts only some."""
    record = read_json(out / SWEEP_FILE, SWEEP_VERSION)
    statuses = {_status(out / name) for name in record["runs"]}
    return statuses - {None} == {"crashed"} and not record["table_runs"]


class RunQueue:
    """Which of a study's runs are due: all that are not done, or those that its searches need next."""

    def __init__(self, study: Study, out: Path, table: Path | None = None) -> None:
        """A run that has a row in the `table` is done, and each finished run gets one."""
        self.study = study
        self.out = out
        self.table = ResultsTable(table) if table else None
        self.matching = _checked_matching(study, out, self.table)
        self.configs = self.matching.configs
        self._varied = _varied_keys(self.configs)  # TensorBoard's HParams shows these
        self._finished: dict[str, RunResult] = {}  # by out_dir
        self._only_in_table: set[str] = set()

    def due(self, running: Collection[str] = ()) -> list[RunConfig]:
        """Apart from those `running`, by out_dir. It also lists the runs in the folder, whose lock the caller holds."""
        if key := self.study.search:
            due = [config for search in self._searches_at_rest(key, running) for config in self._next_of(search, key)]
            begun = [config for config in self.configs if config.out_dir in self._finished or config.out_dir in running]
            listed = begun + due
        else:
            rest = [config for config in self.configs if config.out_dir not in running]
            due = [config for config in rest if not self.result(config)] if self.table else unfinished(rest)
            listed = self.configs
        self._write_record([config for config in listed if config.out_dir not in self._only_in_table])
        for run in map(self._finished.__getitem__, self._only_in_table):
            if run.summary["precision"] and not run.config.requested_precision:
                claim_precision(self.out, run.summary["precision"])
                break
        for config in due:
            self._pin_tokens(config)
        return due + [config for config in listed if config.out_dir not in running and lacks_task_scores(config)]

    def missing(self) -> list[RunConfig]:
        """The whole grid's runs that are not done. It writes nothing."""
        return [config for config in unfinished(self.configs) if not self._row(config)]

    def _row(self, config: RunConfig) -> RunResult | None:
        return self.table.find(config, self.matching.corpora[config.out_dir]) if self.table else None

    def result(self, config: RunConfig) -> RunResult | None:
        """The finished run, from its folder or else from the table."""
        name = config.out_dir
        if name in self._finished:
            return self._finished[name]
        if not unfinished([config]):
            self._finished[name] = RunResult.read(RunFolder(Path(name)), Path(name).name)
            if self.table:
                self.table.add(self._finished[name])
        elif row := self._row(config):
            self._finished[name] = row
            self._only_in_table.add(name)
        return self._finished.get(name)

    def _searches_at_rest(self, key: str, running: Collection[str]) -> list[list[RunConfig]]:
        """A search waits for all of its own runs, so that its path does not depend on which ends first."""
        pairs = zip(self.study.cells, self.configs, strict=True)
        groups = grouped(pairs, lambda pair: repr(pair[0].settings | {key: None}))
        searches = [[config for _, config in group] for group in groups]
        return [search for search in searches if not any(config.out_dir in running for config in search)]

    def _next_of(self, configs: list[RunConfig], key: str) -> list[RunConfig]:
        value_of = attrgetter(key)
        values = sorted(set(map(value_of, configs)))
        seeds = list(dict.fromkeys(config.train.seed for config in configs))
        trials = {(values.index(value_of(config)), config.train.seed): config for config in configs}
        done = {trial: run for trial, config in trials.items() if (run := self.result(config))}
        toward = toward_largest_rate if key == RATE else toward_least_warmup
        return [trials[trial] for trial in toward(len(values), seeds, done)]

    def _write_record(self, listed: list[RunConfig]) -> None:
        record = {
            "keys": self.study.keys,
            "varied": self._varied,
            "search": self.study.search,
            "runs": [str(Path(config.out_dir).relative_to(self.out)) for config in listed],
            "parents": self.matching.parents,
            "table_runs": [_row_entry(run) for run in self._finished.values() if not run.has_folder],
            "damaged": {str(path.relative_to(self.out)): why for path, why in self.matching.damaged.items()},
        }
        sweep_output(self.out).write_record(record, SWEEP_VERSION)

    def _pin_tokens(self, config: RunConfig) -> None:
        """A run opens the tokens that its summary names, so a sweep stays on those it began with."""
        folder = RunFolder(Path(config.out_dir))
        sha256 = self.matching.earlier_tokens.get(config.out_dir)
        if sha256 and not folder.exists():
            folder.write_summary(_BEFORE_STEP_1 | {"data_sha256": sha256})


def _row_entry(run: RunResult) -> Json:
    config = run.config.model_dump(mode="json", exclude_defaults=True)
    return {"name": run.name, "config": config, "summary": run.summary}


def run_sweep(study: Study, out: Path, jobs: int | None = None, table: Path | None = None) -> list[RunConfig]:
    """Returns each cell's config, with its out_dir. A run that crashes is tried again by the next call."""
    pool = Pool(study.ranks, jobs)
    queue = RunQueue(study, out, table)
    count = len(queue.configs)
    with working_in(out):
        todo = queue.due()
        news = f"searching along {study.search}" if study.search else f"{count - len(todo)} done, {len(todo)} to go"
        log.info(f"{count} runs: {news}, {pool.slots} at a time")
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as for Ctrl-C
        try:
            _run_due(queue, pool, todo)
        finally:
            signal.signal(signal.SIGTERM, previous)
    return queue.configs


def _run_due(queue: RunQueue, pool: Pool, todo: list[RunConfig]) -> None:
    """A terminal gets a bar and the crashes, so that the report stays on the screen. A log gets a line per run."""
    is_search = queue.study.search is not None
    has_bar = bool(todo) and sys.stderr.isatty()
    tried: set[str] = set()  # by out_dir
    running: set[str] = set()

    def take(due: list[RunConfig]) -> list[RunConfig]:
        new = [config for config in due if config.out_dir not in tried]
        running.update(config.out_dir for config in new)
        return sorted(new, key=_size, reverse=True) if is_search else new  # the longest must not start last

    with progress_bar("sweep", total=None if is_search else len(todo), unit="run", disable=not has_bar) as bar:
        for attempt in pool.run_all(take(todo), len(queue.configs), lambda: take(queue.due(running))):
            news = f"{Path(attempt.config.out_dir).name}: {record_outcome(attempt)}"
            if not has_bar or unfinished([attempt.config]):
                log.info(news)
            if queue.table:  # at once, since the machine may not last until the sweep's end
                queue.result(attempt.config)
            tried.add(attempt.config.out_dir)
            running.discard(attempt.config.out_dir)
            bar.set_postfix_str(news, refresh=False)
            bar.update()


def last_words(attempt: Attempt) -> str:
    """Why this attempt ended. Its log also holds the earlier ones."""
    if attempt.status < 0:
        return f"ended by {signal.Signals(-attempt.status).name}"
    with Path(attempt.config.out_dir, LOG_FILE).open("rb") as file:
        file.seek(attempt.log_start)
        lines = file.read().decode(errors="replace").strip().splitlines()
    return lines[-1] if lines else f"exit status {attempt.status}"


def _checked_matching(study: Study, out: Path, table: ResultsTable | None) -> Matching:
    if RunFolder(out).exists():
        raise InputError(f"{out} has a summary.json, as a run folder does. Give the sweep a folder of its own.")
    check_sweep_folder(out)
    try:
        parents = read_json(out / SWEEP_FILE, SWEEP_VERSION).get("parents", {})
    except NewerFormat:
        raise
    except InputError:
        parents = {}  # it is ours or absent, and is written again from the study
    return match_runs(study, out, parents, table)


def _varied_keys(configs: list[RunConfig]) -> list[str]:
    settings = [flatten(config.model_dump(mode="json", exclude={"out_dir"})) for config in configs]
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]


def _status(run: Path) -> str | None:
    """None for a run that has not started, or whose summary cannot be read."""
    try:
        return RunFolder(run).summary().get("status")
    except InputError:
        return None


def _size(config: RunConfig) -> int:
    return config.train.steps * config.model.n_layer * config.model.d_model


def record_outcome(attempt: Attempt) -> str:
    """Returns it in a few words. A run that died without saying so is marked as crashed."""
    folder = RunFolder(Path(attempt.config.out_dir))
    try:
        summary = folder.summary() if folder.exists() else _BEFORE_STEP_1
    except InputError as error:
        return str(error)
    if summary["status"] in ("finished", "pruned"):
        loss = "" if summary["val_loss"] is None else f", {summary['val_loss']:.3f}"
        return f"{summary['verdict'] or NO_VERDICT}{loss}"
    if attempt.status == EXIT_RESUMABLE:
        return "interrupted"
    reason = summary.get("error") or last_words(attempt)  # the pool clears an earlier attempt's error
    mark_as_crashed(attempt.config, reason)
    return f"crashed: {reason}"


def mark_as_crashed(config: RunConfig, reason: str) -> None:
    folder = RunFolder(Path(config.out_dir))
    with suppress(InputError), sole_writer(folder.path):  # a run that another job holds has not crashed
        summary = folder.summary() if folder.exists() else _BEFORE_STEP_1
        folder.write_summary(summary | {"status": "crashed", "error": reason})
        if not folder.config_path.exists():
            folder.write_config(config)


def describe_dry_run(study: Study, out: Path, jobs: int | None = None, table: Path | None = None) -> str:
    pool = Pool(study.ranks, jobs)
    queue = RunQueue(study, out, table)
    todo = [_with_the_tokens_it_evaluates(config, queue.matching.corpora[config.out_dir]) for config in queue.missing()]
    time = timedelta(seconds=round(expected_seconds(todo, pool) if todo else 0))
    at_once = pool.at_once(todo) if todo and pool.gpus else pool.slots
    line = f"{len(study.cells)} runs, {len(todo)} to go. Expected time: {time} (h:mm:ss), {at_once} at a time."
    if study.search:
        line += " That is the whole grid; the search runs only a part of it."
    return line


def expected_seconds(configs: list[RunConfig], pool: Pool) -> float:
    examples = list({_shape(config): config for config in configs}.values())
    slots = pool.at_once(configs)
    while len(examples) % slots:  # every slot is busy, as in the sweep
        examples.append(examples[0])
    with tempfile.TemporaryDirectory() as scratch:
        pilots = [_pilot(config, Path(scratch, str(number))) for number, config in enumerate(examples)]
        speeds = {_shape(attempt.config): _measured_speed(attempt) for attempt in pool.run_all(pilots, slots)}
    seconds = [speeds[_shape(config)].run_seconds(config, token_flops=1, ranks=1) for config in configs]
    return max(sum(seconds) / slots, max(seconds))


def _measured_speed(attempt: Attempt) -> Speed:
    """In tokens a second, so each token counts as one operation."""
    folder = RunFolder(Path(attempt.config.out_dir))
    if not folder.is_done():
        raise InputError(f"A trial run crashed: {last_words(attempt)}")
    step_s = statistics.median(row["step_s"] for row in folder.metrics())
    return Speed(attempt.config.batch_tokens / step_s, start_s=attempt.seconds - PILOT_STEPS * step_s)


def _with_the_tokens_it_evaluates(config: RunConfig, corpus: Corpus) -> RunConfig:
    tokens = min(config.train.eval_tokens, sum(len(part.val) for part in corpus.parts))
    return config.model_copy(update={"train": config.train.model_copy(update={"eval_tokens": tokens})})


def _shape(config: RunConfig) -> str:
    """The settings that decide what a step costs. Placements differ by little."""
    model = {"n_layer", "n_head", "d_model", "d_ff", "seq_len"}
    train = {"batch_size", "micro_batch_size", "zero_stage", "precision", "compile", "activation_checkpointing"}
    return config.model_dump_json(include={"model": model, "train": train, "data": {"tokenizer", "vocab_size"}})


def _pilot(config: RunConfig, folder: Path) -> RunConfig:
    changes = {"out_dir": str(folder), "train.steps": PILOT_STEPS, "train.eval_tokens": 1, "monitor.first_steps": 1}
    return with_changes(config, changes | {"train.phases": []})
