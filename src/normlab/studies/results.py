"""The result of a run, from its folder or from a row of a table, and one name for one thing over many runs."""

import hashlib
import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from normlab.configs.loading import flatten, validate
from normlab.configs.model_schema import ModelConfig
from normlab.configs.placements import PLACEMENTS
from normlab.configs.schema import RunConfig
from normlab.diagnostics.post_mortem import rejudged
from normlab.runs.curve import Branch
from normlab.runs.folder import EXTERNAL, RunFolder
from normlab.runs.history import History, read_history
from normlab.runs.records import NO_VERDICT, MetricsRow, recoveries_of
from normlab.runs.study_folder import SWEEP_FILE, SWEEP_VERSION, find_run_folders
from normlab.studies.identity import is_built_in, placement_definition, resolved_settings
from normlab.util.console import counted
from normlab.util.errors import InputError, NewerFormat
from normlab.util.files import Json, read_json

RATE, WARMUP, SEED = "optim.lr", "schedule.warmup_steps", "train.seed"

TAG_MARK = "#"
FULL_NAMES = {
    "post": "Post-LN",
    "pre": "Pre-LN",
    "sandwich": "Sandwich-LN",
    "peri": "Peri-LN",
    "output": "Output norm",
    "deepnorm": "DeepNorm",
    "normformer": "NormFormer",
    "mix": "Mix-LN",
    "scaled": "LayerNorm Scaling",
    "rezero": "ReZero",
    "tfixup": "T-Fixup",
    "plain": "Plain stack",
    "keel": "KEEL",
    "hybrid": "HybridNorm",
    "depth_sandwich": "Depth-scaled Sandwich-LN",
    "parallel": "Parallel block",
    "mhc": "mHC",
    "attn_residual": "Attention Residuals",
    "gated_residual": "Gated residual",
    "averaged_sandwich": "Averaged Sandwich-LN",
}


@dataclass(eq=False)
class RunResult:
    name: str
    path: Path
    config: RunConfig  # of another trainer's run, only the defaults
    summary: Json
    history: History
    damage: str | None = None  # what is wrong with its metrics. Its history is then empty, and its result stands
    has_folder: bool = True

    @classmethod
    def read(cls, folder: RunFolder, name: str) -> "RunResult":
        """A run that an older rule judged is judged again. Its folder is only read."""
        config, summary = read_record(folder)
        steps = summary["steps"] if summary["status"] in ("finished", "pruned") else 0
        try:
            history = read_history(folder, summary, steps)
        except InputError as error:
            return cls(name, folder.path, config, summary, History(summary.get("unigram_loss")), str(error))
        return cls(name, folder.path, config, rejudged(folder, history, config), history)

    @classmethod
    def of_row(cls, name: str, config: RunConfig, summary: Json) -> "RunResult":
        """A run that is known only from a row of a sweep's --table."""
        return cls(name, Path(), config, summary, History.of(summary), has_folder=False)

    @property
    def is_external(self) -> bool:
        """Whether a Monitor recorded it in another trainer. Its settings are then unknown."""
        return _is_external(self.summary)

    @cached_property
    def settings(self) -> Json:
        """Every setting by its dotted key."""
        return flatten(self.config.model_dump(mode="json", exclude={"out_dir"}))

    @property
    def is_done(self) -> bool:
        return self.summary["status"] in ("finished", "pruned")

    @property
    def outcome(self) -> str:
        """Its verdict, or its status if it is not done."""
        if not self.is_done:
            return self.summary["status"]
        return self.summary["verdict"] or NO_VERDICT

    @property
    def has_learned(self) -> bool:
        return self.outcome in ("stable", "spiky")

    @cached_property
    def initial_loss(self) -> float:
        """Where even the first loss was not finite, that of a uniform guess."""
        first = self.history.losses[0] if len(self.history) else self.summary.get("initial_loss") or math.nan
        return float(first) if math.isfinite(first) else math.log(self.summary.get("vocab_size", 2))

    @property
    def score(self) -> float:
        """The validation loss. A diverged run scores its initial loss, so that it weighs on every mean."""
        return self.initial_loss if self.outcome == "diverged" else self.summary["val_loss"]

    @property
    def gain(self) -> float:
        return self.history.unigram_loss - self.score

    @property
    def unigram_loss(self) -> float:
        return self.history.unigram_loss

    @property
    def bigram_loss(self) -> float | None:
        return self.summary.get("bigram_loss")

    @property
    def has_failed(self) -> bool:
        return self.outcome in ("stalled", "diverged")

    def metrics(self) -> Iterable[MetricsRow]:
        """Every row, read from its folder. A row of a table has none, and neither has a damaged run."""
        return RunFolder(self.path).metrics() if self.has_folder and not self.damage else ()

    @property
    def tokens(self) -> int:
        """Those of all its planned steps. A branch may have had another batch size before."""
        return Branch.of(self.summary).tokens_until(self.config, self.config.train.steps)

    @property
    def init_grad_norm(self) -> float:
        """Of all the blocks together, at step 1. A table's row has it in its summary."""
        by_block = self.history.layers("grad_norm")[:1]
        return float(np.linalg.norm(by_block)) if by_block.size else self.summary.get("init_grad_norm", math.nan)

    @property
    def residual_peak(self) -> float:
        peaks = self.history.layers("residual_max")
        return float(peaks.max()) if peaks.size else self.summary.get("residual_peak", math.nan)

    @property
    def final_training_loss(self) -> float:
        """The median of its last twentieth."""
        ending = self.history.losses[-max(len(self.history) // 20, 1) :]
        return float(np.median(ending)) if len(ending) else math.nan


@dataclass
class RunSet:
    """The runs that a command was given."""

    runs: list[RunResult]
    grid_keys: list[str]
    not_started: int
    is_searched: bool = False
    unreadable: list[str] = field(default_factory=list)  # what is wrong with each folder that gave no run
    external: list[RunResult] = field(default_factory=list)  # of other trainers
    only_in_table: int = 0  # runs of a sweep by normlab 0.1.0 that have a row in its --table, and no folder

    def warnings(self) -> list[str]:
        """A sentence for each run, or kind of run, that is missing from the results or is only partly in them."""
        statuses = Counter(run.outcome for run in self.runs if not run.is_done)
        warnings = [
            f"Every mean leaves out {counted(count, 'run')} with the status {status}. Start a run again to finish it."
            for status, count in statuses.items()
        ]
        if self.not_started:
            warnings.append(f"The sweep has yet to start {counted(self.not_started, 'run')}.")
        if self.only_in_table:
            warnings.append(
                f"Left out {counted(self.only_in_table, 'run')} that only the sweep's --table has, "
                "so a best learning rate or a limit here may be wrong. Run the sweep's command again to rank them too."
            )
        warnings += [f"A damaged run is left out: {problem}" for problem in self.unreadable]
        damaged = [run for run in self.runs + self.external if run.damage]
        warnings += [f"{run.name} has no curves or layer measures: {run.damage}" for run in damaged]
        for run in self.runs:
            if recoveries := recoveries_of(run.summary):
                told = " ".join(map(str, recoveries))
                warnings.append(f"{run.name} recovered, so its loss is not that of its settings alone. {told}")
        if self.external:
            warnings.append(
                f"The ranking leaves out {counted(len(self.external), 'run')} of other trainers, "
                "whose settings are unknown."
            )
        return warnings


def has_started(folder: RunFolder) -> bool:
    """Before a run has written its config, its folder holds at most a log, a job and a summary of no steps."""
    if folder.config_path.exists() or folder.metrics_path.exists():
        return True
    return folder.exists() and folder.summary().get("steps") != 0


def read_record(folder: RunFolder) -> tuple[RunConfig, Json]:
    """A run's config and summary. An InputError names the file that is damaged."""
    summary = folder.summary()
    if not _is_whole(summary):
        raise InputError(f"{folder.path / 'summary.json'} is damaged: it lacks the run's result. Restore the file.")
    if _is_external(summary):
        return RunConfig(), summary
    try:
        config = folder.config()
    except (InputError, OSError) as error:
        raise InputError(f"{folder.config_path} is damaged ({str(error).rstrip('.')}). Restore the file.") from None
    if "monitor" not in config.model_fields_set:  # it follows all that decides a result, which would read as defaults
        raise InputError(f"{folder.config_path} is damaged: it is cut short. Restore the file.")
    return config, summary


def find_runs(paths: Sequence[str | Path]) -> RunSet:
    """The runs at or below each path. Of a sweep, those of its present grid."""
    run_folders: dict[Path, RunFolder] = {}
    sweeps: list[Json] = []
    for path in (Path(path).expanduser() for path in paths):
        below, sweep_folders = find_run_folders(path)
        sweeps += [read_json(folder / SWEEP_FILE, SWEEP_VERSION) for folder in sweep_folders]
        has_rows = any(sweep.get("table_runs") for sweep in sweeps)
        if not (has_rows or any(folder.exists() or folder.config_path.exists() for folder in below)):
            raise InputError(f"There is no run in {path}. Give a run's out_dir, a sweep, or a folder of runs.")
        run_folders |= {folder.path.resolve(): folder for folder in below}
    found = RunSet(
        runs=[],
        grid_keys=list(dict.fromkeys(key for sweep in sweeps for key in sweep["keys"])),
        not_started=0,
        is_searched=any(sweep.get("search") for sweep in sweeps),
        unreadable=[problem for sweep in sweeps for problem in sweep.get("damaged", {}).values()],
        only_in_table=sum(sweep.get("only_in_table", 0) for sweep in sweeps),
    )
    root = os.path.commonpath([path.parent for path in run_folders] or [Path()])
    for path, folder in run_folders.items():
        try:
            if has_started(folder):
                run = RunResult.read(folder, str(path.relative_to(root)))
                (found.external if run.is_external else found.runs).append(run)
            else:
                found.not_started += 1
        except NewerFormat:
            raise
        except InputError as error:
            found.unreadable.append(str(error))
    for entry in (entry for sweep in sweeps for entry in sweep.get("table_runs", ())):
        config = validate(RunConfig, entry["config"], {"is_stored": True})
        found.runs.append(RunResult.of_row(entry["name"], config, entry["summary"]))
    if found.unreadable and not found.runs and not found.external:
        raise InputError(f"No run can be read. {found.unreadable[0]}")
    return found


def _is_external(summary: Json) -> bool:
    return summary.get("trainer") == EXTERNAL


def _is_whole(summary: Json) -> bool:
    if not ({"status", "verdict", "val_loss"} <= summary.keys() and isinstance(summary.get("steps"), int)):
        return False
    if _is_external(summary):
        return True
    has_loss = summary["status"] in ("finished", "pruned") and summary["verdict"] != "diverged"
    return isinstance(summary["val_loss"], int | float) or not has_loss


def short_name(model: ModelConfig) -> str:
    """The placement's name. A custom one that has taken a built-in name is marked, so it never passes for that."""
    is_shadow = model.placement in PLACEMENTS and not is_built_in(model)
    return f"{model.placement} (custom)" if is_shadow else model.placement


def full_name(model: ModelConfig) -> str:
    """Such as Peri-LN. A custom placement has the name that its user gave it."""
    name = short_name(model)
    return FULL_NAMES.get(name, name) if name in PLACEMENTS else name


def shape_name(model: ModelConfig) -> str:
    """A proxy's learning rates are those of the width that it stands for, so that is named too."""
    proxy = f" as a proxy of {model.proxy_width:,}" if model.proxy_width else ""
    return f"{model.n_layer} blocks of width {model.d_model:,}{proxy}"


def with_distinct_placements(runs: list[RunResult], target: ModelConfig | None = None) -> list[RunResult]:
    """Where one name stands for several placements, each gets a tag, as in `mine#3fa2`.

    The target's placement keeps its name, and otherwise a built-in one does.
    """
    definitions = defaultdict(set)
    owners = {}
    for model in (run.config.model for run in runs):
        definitions[model.placement].add(_definition(model))
        if is_built_in(model):
            owners[model.placement] = _definition(model)
    if target:
        definitions[target.placement].add(_definition(target))
        owners[target.placement] = _definition(target)

    def named(run: RunResult) -> RunResult:
        model = run.config.model
        if len(definitions[model.placement]) == 1 or owners.get(model.placement) == _definition(model):
            return run
        name = f"{model.placement}{TAG_MARK}{hashlib.sha256(_definition(model).encode()).hexdigest()[:4]}"
        rows = model.custom_placements | {name: model.layout}
        renamed = model.model_copy(update={"placement": name, "custom_placements": rows})
        return replace(run, config=run.config.model_copy(update={"model": renamed}))

    return [named(run) for run in runs]


def renaming_notes(before: list[RunResult], after: list[RunResult]) -> list[str]:
    """A sentence for each placement that `with_distinct_placements` has tagged."""
    notes = {}
    for old, new in zip(before, after, strict=True):
        name, tagged = old.config.model.placement, new.config.model.placement
        if name != tagged and tagged not in notes:
            notes[tagged] = f"Different placements are called {name}. That of the run {old.name} is shown as {tagged}."
    return list(notes.values())


def with_common_spellings(runs: list[RunResult], grid_keys: list[str]) -> list[RunResult]:
    """Runs on the same tokens, and from the same start, name them as the newest of those runs does.

    A precision that a DeepSpeed file chose is shown as `train.precision`.
    """
    data_keys = [key for key in grid_keys if key.startswith("data.")]

    def inputs(run: RunResult) -> str:
        settings = resolved_settings(run.config)
        tokens = run.summary.get("data_sha256") or run.name, run.summary.get("tokenizer_sha256")
        return json.dumps([tokens, *(settings.get(k) for k in ("train.start_from", "train.weights_from", *data_keys))])

    keys = {run: inputs(run) for run in runs}
    by_age = sorted(runs, key=lambda run: RunFolder(run.path).config_path.stat().st_mtime_ns if run.has_folder else 0)
    newest = {keys[run]: run.config for run in by_age}

    def respelled(run: RunResult) -> RunResult:
        example = newest[keys[run]]
        train = {"start_from": example.train.start_from, "weights_from": example.train.weights_from}
        train["precision"] = run.config.requested_precision or "auto"
        config = run.config.model_copy(
            update={"data": example.data, "train": run.config.train.model_copy(update=train)}
        )
        return run if config == run.config else replace(run, config=config)

    return [respelled(run) for run in runs]


def _definition(model: ModelConfig) -> str:
    return json.dumps(placement_definition(model), sort_keys=True)
