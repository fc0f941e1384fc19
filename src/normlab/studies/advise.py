"""`normlab advise`: running a ladder within a budget, here or as Slurm job arrays, and its folder."""

import hashlib
import json
import logging
import math
import re
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from normlab.configs.loading import CAP
from normlab.configs.schema import RunConfig
from normlab.runs.folder import RunFolder
from normlab.runs.migrate import earlier_spellings, stored_corpus
from normlab.runs.study_folder import ADVICE_FILE, ADVICE_PROGRESS_FILE, LAUNCH_FILE, SCRIPT_FILE
from normlab.studies.advice_plan import MOST_SEEDS, RATES, Budget, Design, Hardware, settling_cost
from normlab.studies.advice_search import LadderRun, Search
from normlab.studies.identity import result_settings
from normlab.studies.ladder import TOKENS_PER_PARAM, Rung, proxy_sizes, smaller_sizes
from normlab.studies.pool import LOG_FILE, Pool, visible_gpus
from normlab.studies.recommendation import Recommendation, recommend_for
from normlab.studies.results import RunResult
from normlab.studies.slurm import prepare_tasks
from normlab.studies.sweep import record_outcome
from normlab.training.epochs import epochs_in
from normlab.training.preflight import preflight
from normlab.util.console import counted, progress_bar
from normlab.util.errors import InputError
from normlab.util.files import Contents, Json, OutputFolder, read_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
PROGRESS_FILE = ADVICE_PROGRESS_FILE
PAGE_FILE = "advice.html"
RUNGS_FILE = "rungs.csv"
_ADVISED = ("optim.lr", "schedule.min_lr", "schedule.warmup_steps", "model.placement", "train.seed")

OVERRUN = 0.08  # of the budget: past this, runs are stopped where they are
CLOSING_S = 2.0  # kept for the forecast and the page
ROUND_SHARE = 1 / 3  # of what is left, so that a wrong guess of the speed is corrected before it is all spent


@dataclass
class AdviceProgress:
    """What progress.json holds."""

    target: str  # a digest of its settings, and of the runs' ranks
    counts_gpus: bool
    sizes: list[str]
    warmup: int
    max_tokens: int | None
    data_sha256: str | None = None
    spent_s: float = 0.0
    timed_s: float = 0.0  # the part of that which went into runs
    tokens_per_param: int = TOKENS_PER_PARAM
    began_at: float = field(default_factory=time.time)  # a deadline counts from here
    expected_s: float = 0.0  # what the assumed speeds gave for those runs

    @property
    def slowness(self) -> float:
        """Measured over assumed cost."""
        return self.timed_s / self.expected_s if self.expected_s else 1.0


def advice_output(out: Path) -> OutputFolder:
    return OutputFolder(out, Contents(PROGRESS_FILE, (ADVICE_FILE, PAGE_FILE, LAUNCH_FILE, RUNGS_FILE, SCRIPT_FILE)))


def resume_or_begin(design: Design, budget: Budget, ranks: int, out: Path) -> tuple[Design, AdviceProgress]:
    """A folder that has begun keeps its first rung and its warmup, whatever the budget is now. It writes nothing."""
    advice_output(out).check()
    if RunFolder(out).exists() or (out / "runs").is_file():
        raise InputError(f"{out} holds a run, or a file called runs. Give advise a folder of its own.")
    if not (out / PROGRESS_FILE).exists():
        names = [size.name for size in design.sizes]
        return design, AdviceProgress(
            _digest(design.target, ranks),
            budget.counts_gpus,
            names,
            design.warmup,
            design.max_tokens,
            tokens_per_param=design.tokens_per_param,
        )
    stored = read_json(out / PROGRESS_FILE, FORMAT_VERSION)
    try:
        progress = AdviceProgress(**{key: value for key, value in stored.items() if key != "format_version"})
    except TypeError:
        raise InputError(f"{out / PROGRESS_FILE} is damaged. Restore it, or choose another folder.") from None
    every_size = [*proxy_sizes(design.target, ranks, progress.tokens_per_param), *smaller_sizes(design.target, ranks)]
    sizes = [size for size in reversed(every_size) if size.name in progress.sizes]
    began_as = next(
        (each for each in earlier_spellings(design.target) if _digest(each, ranks) == progress.target), None
    )
    if not (began_as and sizes):
        raise InputError(f"{out} has the runs for another planned run, or of other --ranks. Choose another folder.")
    if progress.counts_gpus != budget.counts_gpus:
        kind = "GPU-hours" if progress.counts_gpus else "time"
        raise InputError(f"{out} began with a budget in {kind}. Give the new one in {kind} too.")
    target = design.target.with_automatic({CAP: began_as.data.max_tokens})
    return replace(design, target=target, sizes=sizes, warmup=progress.warmup, max_tokens=progress.max_tokens), progress


def _digest(target: RunConfig, ranks: int) -> str:
    free = (*_ADVISED, "model.d_ff_multiple")  # a stored ladder of gpt_350m or gpt_1b may have another
    settings = {key: value for key, value in result_settings(target).items() if key not in free}
    return hashlib.sha256(json.dumps([settings, ranks], sort_keys=True).encode()).hexdigest()


def save_progress(progress: AdviceProgress, out: Path) -> None:
    advice_output(out).write_record(vars(progress), FORMAT_VERSION)


def run_path(design: Design, job: LadderRun, out: Path) -> Path:
    name = job.choice.placement
    if not re.fullmatch(r"[a-z0-9_]{1,40}", name):  # a user's name may hold anything
        name = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    if job.choice.variant:
        name += "," + hashlib.sha256(repr(job.choice.variant).encode()).hexdigest()[:6]
    size = design.sizes[job.level]
    return out / "runs" / f"{size.name},{name},warmup={job.choice.warmup},lr={RATES[job.place]:g},seed={job.seed}"


def config_of(design: Design, job: LadderRun, out: Path) -> RunConfig:
    config = design.config(design.sizes[job.level], job.choice, RATES[job.place], job.seed)
    return config.model_copy(update={"out_dir": str(run_path(design, job, out))})


def finished_run(path: Path) -> RunResult | None:
    folder = RunFolder(path)
    return RunResult.read(folder, path.name) if folder.exists() and folder.is_done() else None


def stored_results(design: Design, out: Path) -> dict[LadderRun, RunResult]:
    present = set(out.glob("runs/*"))
    jobs = (
        LadderRun(level, choice, place, seed)
        for level in range(len(design.sizes) if present else 0)
        for choice in design.choices
        for place in range(len(RATES))
        for seed in range(MOST_SEEDS)
    )
    paths = {job: path for job in jobs if (path := run_path(design, job, out)) in present}
    return {job: run for job, path in paths.items() if (run := finished_run(path))}


class _OutOfBudget(BaseException):
    """Raised by a timer at any point, so no `except Exception` may swallow it."""


class Scheduler:
    def __init__(self, design: Design, progress: AdviceProgress, hardware: Hardware, budget: Budget, out: Path) -> None:
        self.design = design
        self.progress = progress
        self.hardware = hardware
        self.budget = budget
        self.out = out
        self.results = stored_results(design, out)
        self.search = Search(design, self.results)
        self.crashed: dict[LadderRun, str] = {}
        examples = [design.example(size) for size in design.sizes]
        self._sized = [hardware.sized_for(config) for config in examples]  # by level
        self._run_s = [own.run_seconds(config) for own, config in zip(self._sized, examples, strict=True)]
        self._compiling_s = [hardware.compiling_seconds(config) for config in examples]
        self._ticked = time.monotonic()

    def run_here(self, jobs_at_once: int | None, began: float) -> None:
        """`began` is when this command did. A call that finds nothing to do costs nothing."""
        if not self._next_round():
            return
        self._ticked = began
        self._prepare_data()
        has_bar = sys.stderr.isatty()
        shape = "{desc}: {percentage:3.0f}% of the budget |{bar}| {postfix}"
        with progress_bar("advise", total=self.budget.seconds, bar_format=shape, disable=not has_bar) as bar:
            self._tick()
            told = set(self.search.dropped())
            with suppress(_OutOfBudget), self._stopping():
                while jobs := self._next_round():
                    # Only the sizes below count: a search that is still going on may yet save a placement.
                    for name, reason in self.search.dropped(jobs[0].level).items():
                        if name not in told:
                            log.info(f"{name} is dropped: {reason}.")
                            told.add(name)
                    own = self._sized[jobs[0].level]
                    at_once = jobs_at_once or (own.lanes if own.gpus and own.gpus < len(visible_gpus()) else None)
                    self._run_round(jobs, Pool(own.ranks, at_once), bar)
            self._tick()

    def write_array(self, jobs_at_once: int | None) -> int:
        """Returns the number of tasks. What is spent is what the finished runs say that they took."""
        if self._next_round(is_whole=True):
            self._prepare_data()
        start_s = self.hardware.speed.start_s
        progress = self.progress
        progress.timed_s = sum(
            (run.summary["train_s"] + start_s) * (run.summary.get("world_size") or 1) for run in self.results.values()
        )
        progress.expected_s = sum(self._sized[job.level].share(self._run_s[job.level]) for job in self.results)
        progress.spent_s = progress.timed_s
        save_progress(progress, self.out)
        if jobs := self._next_round(is_whole=True):
            own = self._sized[jobs[0].level]
            at_once = min(filter(None, [jobs_at_once, own.gpus and own.gpus // own.ranks]), default=None)
            configs = [config_of(self.design, job, self.out) for job in jobs]
            advice_output(self.out).write(SCRIPT_FILE, prepare_tasks(configs, own.ranks, at_once))
        return len(jobs)

    def _prepare_data(self) -> None:
        """Once, and not in each run. It also finds what any run would refuse."""
        config = self.design.example(self.design.sizes[0])
        corpus = stored_corpus(config.data, self.progress.data_sha256)
        if self.progress.data_sha256 not in (None, corpus.sha256):
            raise InputError(f"The data has changed since the runs in {self.out}. Choose another folder.")
        self.progress.data_sha256 = corpus.sha256
        first = config.model_copy(update={"out_dir": str(self.out / "runs" / "first")})
        preflight(first, self.hardware.ranks, lambda *_: corpus)
        for size in self.design.sizes:
            epochs = epochs_in(corpus, self.design.example(size))
            if any(each.epochs > 1 for each in epochs):
                log.warning(f"Runs of size {size.name} repeat their data. Epochs: {'; '.join(map(str, epochs))}.")

    def _next_round(self, is_whole: bool = False) -> list[LadderRun]:
        left = self.budget.seconds - self.progress.spent_s - CLOSING_S * self.hardware.charge
        if self.hardware.gpus or not self.hardware.is_cluster:
            per_second = self.hardware.gpus if self.hardware.is_cluster else self.hardware.charge
            left = min(left, self._time_left * (per_second or 1))
        due = self.search.due(left, self._price, self.crashed)
        due = [job for job in due if self.progress.slowness * self._run_s[job.level] < self._time_left]
        jobs: list[LadderRun] = []
        for job in due:
            own = self._sized[job.level]
            if own.ranks != self._sized[due[0].level].ranks:  # a round's runs have one number of ranks
                continue
            cost = self.progress.slowness * self._expected([*jobs, job])
            fills_the_lanes = len(jobs) >= own.lanes and len(jobs) % own.lanes == 0
            if cost > left or (not is_whole and fills_the_lanes and cost > ROUND_SHARE * left):
                break
            jobs.append(job)
        return jobs

    @property
    def _time_left(self) -> float:
        return self.progress.began_at + self.hardware.deadline_s - time.time()

    def _price(self, level: int, runs: float) -> float:
        compiling_s = self._compiling_s[level] / 2 if runs > 2 else 0  # a placement's two warmups share it
        return self.progress.slowness * self._sized[level].share(runs * self._run_s[level] + compiling_s)

    def _expected(self, jobs: list[LadderRun]) -> float:
        compiled = {(job.level, job.choice.name) for job in self.results}
        seconds = []
        for job in jobs:
            model = job.level, job.choice.name
            seconds.append(self._run_s[job.level] + (0 if model in compiled else self._compiling_s[job.level]))
            compiled.add(model)
        return self._sized[jobs[0].level].cost(seconds)

    def _run_round(self, jobs: list[LadderRun], pool: Pool, bar: Any) -> None:
        configs = {job: config_of(self.design, job, self.out) for job in jobs}
        for config in configs.values():
            RunFolder(Path(config.out_dir)).output.check()
        by_folder = {config.out_dir: job for job, config in configs.items()}
        expected, spent = self._expected(jobs), self.progress.spent_s
        with closing(pool.run_all(list(configs.values()), pool.slots)) as attempts:
            for attempt in attempts:
                path = Path(attempt.config.out_dir)
                outcome = record_outcome(attempt)
                if run := finished_run(path):
                    self.results[by_folder[str(path)]] = run
                else:
                    self.crashed[by_folder[str(path)]] = f"{path / LOG_FILE}: {outcome}"
                self._tick()
                bar.set_postfix_str(f"{path.name}: {outcome}", refresh=False)
                bar.update(min(self.progress.spent_s, self.budget.seconds) - bar.n)
                if bar.disable or not run:
                    log.info(f"[{self.budget.spell(self.progress.spent_s)} of {self.budget}] {path.name}: {outcome}")
        if not self.results:
            raise InputError(f"No run has finished. See {next(iter(self.crashed.values()))}")
        self.progress.timed_s += self.progress.spent_s - spent
        self.progress.expected_s += expected

    def _tick(self) -> None:
        now = time.monotonic()
        self.progress.spent_s += (now - self._ticked) * self.hardware.charge
        self._ticked = now
        save_progress(self.progress, self.out)

    @contextmanager
    def _stopping(self) -> Iterator[None]:
        """At the end of the budget, and on SIGTERM as on Ctrl-C. The runs then save, and their time is counted."""

        def run_out(*_: object) -> None:
            raise _OutOfBudget

        left_s = ((1 + OVERRUN) * self.budget.seconds - self.progress.spent_s) / self.hardware.charge - CLOSING_S
        left_s = min(left_s, self._time_left - CLOSING_S)
        handlers: dict[int, Any] = {signal.SIGALRM: run_out, signal.SIGTERM: signal.default_int_handler}
        previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        try:
            signal.setitimer(signal.ITIMER_REAL, min(max(left_s, 0.01), 1e8))
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            for number, handler in previous.items():
                signal.signal(number, handler)
            self._tick()


@dataclass(frozen=True)
class Advice:
    """The recommendation, and what the ladder cost and left undone."""

    recommendation: Recommendation
    rungs: list[Rung]
    dropped: dict[str, str]  # by placement, why
    unused_runs: list[str]  # of searches that are not finished
    untried: list[str]  # placements for which the budget had no room
    crashed: list[str]
    runs: int
    budget: Budget
    spent_s: float
    settling_s: float | None  # the budget that would settle it; None if this one has, or none would
    hardware: str
    planned_s: float = math.inf  # what the planned run itself would cost

    @property
    def is_worth_settling(self) -> bool:
        return self.settling_s is not None and self.settling_s - self.spent_s < self.planned_s

    @property
    def config(self) -> RunConfig:
        assert self.recommendation.config  # a planned run gets a guess at the least
        return self.recommendation.config

    @property
    def doubts(self) -> list[str]:
        doubts = list(self.recommendation.doubts)
        if self.untried:
            doubts.append(f"the budget had no room to try {', '.join(self.untried)}")
        if self.crashed:
            doubts.append(
                f"{counted(len(self.crashed), 'run')} crashed, and the same command tries them again: {self.crashed[0]}"
            )
        return doubts

    def as_json(self) -> Json:
        recommendation, config = self.recommendation, self.config
        return {
            "placement": config.model.placement,
            "lr": config.optim.lr,
            "warmup_steps": config.schedule.warmup_steps,
            "settings": recommendation.settings,
            "safety": recommendation.safety,
            "is_guess": recommendation.is_guess,
            "trust": recommendation.trust,
            "margin": recommendation.candidates[0].margin if recommendation.candidates else None,
            "spent_s": self.spent_s,
            "budget_s": self.budget.seconds,
            "settling_budget": self.budget.spell(self.settling_s) if self.settling_s else None,
            "runs": self.runs,
            "unused_runs": self.unused_runs,
            "doubts": recommendation.guess_reasons + self.doubts,
            "dropped": self.dropped,
            "candidates": [
                {"placement": each.choice.placement, "warmup_steps": each.choice.warmup, "lr": each.lr}
                | {"settings": each.choice.settings}
                | {"edge": asdict(each.edge), "loss_ratio": asdict(each.loss)}
                for each in recommendation.candidates
            ],
        }


def planned_cost(design: Design, hardware: Hardware) -> float:
    """Of the planned run itself, in the budget's seconds."""
    sized = hardware.sized_for(design.target)
    seconds = sized.run_seconds(design.target)
    return sized.share(seconds) if sized.gpus else sized.cost([seconds])


def advice_of(scheduler: Scheduler, where: str) -> Advice:
    design, progress = scheduler.design, scheduler.progress
    rungs = scheduler.search.rungs()
    dropped = scheduler.search.dropped()
    recommendation = recommend_for(design.target, rungs)
    chosen = [candidate.choice.name for candidate in recommendation.candidates[:1]]
    tried = {rung.config.model.placement for rung in rungs}
    settling_s = progress.slowness * settling_cost(design, scheduler.hardware) + progress.spent_s
    top = design.sizes[-1].settings
    is_exhausted = any(rung.shape == (top["model.n_layer"], top["model.d_model"]) and rung.seeds > 1 for rung in rungs)
    return Advice(
        recommendation=recommendation,
        rungs=rungs,
        dropped={name: reason for name, reason in dropped.items() if name not in chosen},
        unused_runs=sorted(run_path(design, job, scheduler.out).name for job in scheduler.search.unused()),
        untried=[name for name in design.placements if name not in tried],
        crashed=list(scheduler.crashed.values()),
        runs=len(scheduler.results),
        budget=scheduler.budget,
        spent_s=progress.spent_s,
        settling_s=None
        if recommendation.safety == "safe" or is_exhausted
        else max(settling_s, 1.5 * scheduler.budget.seconds),
        hardware=where,
        planned_s=progress.slowness * planned_cost(design, scheduler.hardware),
    )
