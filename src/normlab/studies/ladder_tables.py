"""Rungs from any trainer's table with a row for each run. docs/guides/advise.md lists its columns."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import numpy as np

from normlab.configs.fields import MAX_COUNT
from normlab.configs.loading import schema_keys, with_changes
from normlab.configs.parsing import parse_value
from normlab.configs.phases import steps_for
from normlab.configs.schema import GroupConfig, Role, RunConfig
from normlab.studies.comparisons import Arm, grouped
from normlab.studies.ladder import Rung, shape_settings
from normlab.studies.results import FULL_NAMES, RunResult
from normlab.studies.results_table import FIGURES, KEY_COLUMN, NULL, SETTINGS, Row, read_rows, result_of_row
from normlab.util.console import counted
from normlab.util.errors import NEAR, InputError, similarity, suggest
from normlab.util.files import Settings

REQUIRED = ("n_layer", "d_model", "tokens", "lr", "loss")
COLLAPSED = 1.25  # a configuration has failed if its best loss is this many times that of one no larger or longer
# In place of a unigram loss, over the best loss. Keeping 90% of the gain then means a loss within 10% of the best.
NO_GAIN = 2.0
BLOWN_UP = 12.5  # nats: worse than a uniform guess among any vocabulary's tokens
MAX_ARMS = 1000
_KNOWN = {*REQUIRED, *SETTINGS, *FIGURES, "params", "verdict", "recoveries", "train_s", "precision", KEY_COLUMN}
_SETTING_COLUMNS = {
    key
    for key in schema_keys(RunConfig)
    if "." in key and not key.endswith("_sha256") and not key.startswith(("model.custom_placements", "data.source"))
} - {*SETTINGS.values(), "train.steps", "train.tokens", "schedule.min_lr"}
_SETTING_COLUMNS |= {f"optim.groups.{role}.{key}" for role in get_args(Role) for key in GroupConfig.model_fields}


@dataclass(frozen=True)
class ParsedRow:
    row: Row
    config: RunConfig  # its arm's, whose rate and seed are not the row's
    tokens: int
    params: int | None
    lr: float
    loss: float  # NaN if it diverged


def rungs_of_tables(paths: Sequence[Path], target: RunConfig, warnings: list[str]) -> list[Rung]:
    """It adds to `warnings` what it had to assume."""
    rows = [row for path in paths for row in read_rows(path, REQUIRED)]
    if paths and not rows:
        raise InputError(f"{paths[0]} has a header and no rows. Give it a row for each run.")
    kept = [row for row in rows if not (row.has("recoveries") and row.number("recoveries"))]
    if len(kept) < len(rows):
        warnings.append(f"Left out {counted(len(rows) - len(kept), 'row')} of runs that recovered.")
        rows = kept
    _refuse_near_misses(rows)
    _refuse_too_many_settings(rows)
    configs: dict[str, RunConfig] = {}
    results = [_result(row, target, configs) for row in rows]
    if blank := [row for row in rows if not row.cells["loss"]]:
        warnings.append(
            f"A row with no loss counts as diverged. The table has {len(blank):,}, the first at {blank[0].place}."
        )
    arms = grouped(results, lambda result: (id(result.config), result.tokens, result.params))
    if not all(row.has("unigram_loss") for row in rows):
        warnings.append(
            "Rows have no unigram_loss, so a learning rate is usable if its loss is within 10% of the best."
        )
    if ignored := _ignored_columns(arms):
        warnings.append(f"Rows that differ only in {', '.join(ignored)} count as further seeds of one run.")
    rungs = [_rung(arm, no_gain) for arm, no_gain in zip(arms, _losses_without_gain(arms), strict=True)]
    return [replace(rung, ignored_columns=tuple(ignored)) for rung in rungs]


def _losses_without_gain(arms: list[list[ParsedRow]]) -> list[float]:
    """For each configuration, the loss of a run that has learned nothing, as far as losses alone can tell."""
    best = np.array([min((each.loss for each in arm if each.loss < BLOWN_UP), default=BLOWN_UP) for arm in arms])
    sizes = np.array([arm[0].config.model.n_layer * arm[0].config.model.d_model ** 2 for arm in arms], float)
    tokens = np.array([arm[0].tokens for arm in arms], float)
    losses = []
    for own, size, length in zip(best, sizes, tokens, strict=True):
        rival = best[(sizes <= size) & (tokens <= 1.02 * length)].min()
        has_collapsed = own > COLLAPSED * rival or own == BLOWN_UP
        losses.append(float(own if has_collapsed else NO_GAIN * own))
    return losses


def _refuse_near_misses(rows: list[Row]) -> None:
    """A column that is passed over under a slightly wrong name would leave its setting at the target's."""
    for row in {tuple(row.cells): row for row in rows}.values():
        for column in row.cells.keys() - _KNOWN - _SETTING_COLUMNS:
            if (meant := _meant_column(column)) and meant not in row.cells:
                raise InputError(
                    f"{row.place.rpartition(', line')[0]} has a column {column[:40]!r}. Did you mean {meant}? "
                    "Rename it to that, or remove it."
                )


def _meant_column(column: str) -> str | None:
    if "warm" in column:
        return "warmup_steps"
    if column in ("bs", "bsz") or "batch" in column:
        return "batch_size"
    for short, key in SETTINGS.items():
        if column == key or short in column.split("_") or similarity(column, short) > NEAR:
            return short
    recipe = (key for key in sorted(_SETTING_COLUMNS) if key.startswith(("model.", "optim.", "schedule.")))
    return next(
        (key for key in recipe if column != "name" and column in (key.partition(".")[2], key.replace(".", "_"))), None
    )


def _refuse_too_many_settings(rows: list[Row]) -> None:
    columns = sorted({"tokens", "params", *SETTINGS, *_SETTING_COLUMNS} - {"lr", "seed"})
    settings = set()
    for row in rows:
        settings.add(tuple(map(row.cells.get, columns)))
        if len(settings) > MAX_ARMS:
            raise InputError(f"{row.place}: the table has over {MAX_ARMS:,} settings. Keep those near the planned run.")


def _result(row: Row, target: RunConfig, configs: dict[str, RunConfig]) -> ParsedRow:
    """`configs` keeps those made so far, since the rows of an arm share one."""
    tokens = row.count("tokens")
    changes = _changes(row, target)
    key = repr([changes, tokens, row.has(KEY_COLUMN)])
    if key not in configs:
        configs[key] = _config(row, target, changes, tokens)
    params = row.count("params") if row.has("params") else None
    return ParsedRow(row, configs[key], tokens, params, row.positive("lr"), row.loss())


def _changes(row: Row, target: RunConfig) -> Settings:
    changes: Settings = {"model.placement": _placement(row, target)}
    changes |= {SETTINGS[column]: row.count(column) for column in ("n_layer", "d_model")}
    if row.has("batch_size"):
        changes["train.batch_size"] = row.count("batch_size")
    if row.has("warmup_steps"):
        changes["schedule.warmup_steps"] = row.count("warmup_steps", least=0)
    for column in sorted(row.cells.keys() & _SETTING_COLUMNS):
        if (text := row.cells[column]) not in ("", NULL):
            is_number = row.has_decimal_comma and text[0].isdigit()
            changes[column] = parse_value(text.replace(",", ".") if is_number else text, f"{row.place}: {column}")
    return changes


def _placement(row: Row, target: RunConfig) -> str:
    if not row.has("placement"):
        return "pre"
    name = row.cells["placement"]
    known = {full.lower(): short for short, full in FULL_NAMES.items()} | {short: short for short in FULL_NAMES}
    if name in target.model.layouts:
        return name
    if name.lower() not in known:
        advice = suggest(name, target.model.layouts)
        raise InputError(f"{row.place}: the planned run's config has no placement {name[:40]!r}. {advice}")
    return known[name.lower()]


def _config(row: Row, target: RunConfig, changes: Settings, tokens: int) -> RunConfig:
    base = target.model_copy(update={"deepspeed": {}})
    if row.has(KEY_COLUMN):  # a sweep's table leaves out the settings that are at their defaults
        model = RunConfig().model.model_copy(update={"custom_placements": target.model.custom_placements})
        base = RunConfig(data=target.data, plugins=target.plugins, model=model)
    try:
        if not row.has(KEY_COLUMN) and max(changes["model.n_layer"], changes["model.d_model"]) <= 2**20:
            shape = shape_settings(base.model, changes["model.n_layer"], changes["model.d_model"])
            changes = {f"model.{key}": value for key, value in shape.items()} | changes
        unset: Settings = {
            "train.micro_batch_size": None,
            "schedule.min_lr": 0,
            "train.phases": [],
            "train.steps": MAX_COUNT,
        }
        config = with_changes(base, unset | changes)
        steps = steps_for(max(tokens - config.batch_tokens // 2, 1), config.phases)  # to the nearest
        return with_changes(config, {"train.steps": steps})
    except InputError as error:
        raise InputError(f"{row.place}: {error}") from None


def _ignored_columns(arms: list[list[ParsedRow]]) -> list[str]:
    """Those that alone tell two rows apart."""
    columns: set[str] = set()
    for arm in arms:
        for first, *others in grouped(arm, lambda result: (result.lr, result.row.cells.get("seed"))):
            for other in others:
                columns |= {name for name, cell in other.row.cells.items() if cell != first.row.cells.get(name)}
    return sorted(columns - _KNOWN - _SETTING_COLUMNS)


def _rung(results: list[ParsedRow], no_gain_loss: float) -> Rung:
    runs: dict[float, dict[int, RunResult]] = {}
    seeds: dict[tuple[str, int], int] = {}  # a number for each seed's name, and for each repeat of it
    seen = set()
    for result in sorted(results, key=lambda result: result.lr):
        name = result.row.cells.get("seed", "")
        if (result.lr, name, str(result.loss)) in seen:  # a copy of a row is no second run
            continue
        seen.add((result.lr, name, str(result.loss)))
        by_seed = runs.setdefault(result.lr, {})
        repeat = 0
        while seeds.setdefault((name, repeat), len(seeds)) in by_seed:
            repeat += 1
        by_seed[seeds[name, repeat]] = result_of_row(result.row, result.config, no_gain_loss)
    if any(repeat for _, repeat in seeds):
        runs = _without_stray_repeats(runs)
    rung = Rung.of(Arm({}, runs))
    first = results[0]
    is_assumed = not first.row.has("warmup_steps")
    return replace(
        rung,
        tokens=first.tokens,
        params=first.params or rung.params,
        has_assumed_warmup=is_assumed,
        has_assumed_init=not first.row.has("model.init") and not first.row.has(KEY_COLUMN),
    )


def _without_stray_repeats(runs: dict[float, dict[int, RunResult]]) -> dict[float, dict[int, RunResult]]:
    """An arm's best rate is one with the most seeds, so a rate that was run twice would win by that. Its worst stay."""
    usual = statistics.median_low(map(len, runs.values()))
    kept = {}
    for rate, by_seed in runs.items():
        worst = sorted(by_seed.values(), key=lambda run: -run.score)[:usual]
        kept[rate] = dict(zip(by_seed, worst, strict=False)) if len(by_seed) > usual else by_seed
    return kept
