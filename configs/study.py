"""A study: a grid of run configs, with seeds."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from normlab.configs.errors import InputError
from normlab.configs.loading import (
    find_config,
    inherit,
    merge,
    nest,
    parse_overrides,
    read_settings,
    schema_keys,
    validate,
)
from normlab.configs.parsing import read_mapping
from normlab.configs.schema import Count, RunConfig, Section, Size
from normlab.configs.storage import Json

MAX_RUNS = 10_000


class StudyConfig(Section):
    base: str | dict[str, Any] = Field(default_factory=dict)
    grid: dict[str, Any] = Field(default_factory=dict)
    seeds: list[Count] | None = Field(None, min_length=1)
    exclude: list[dict[str, Any]] = Field(default_factory=list)
    ranks: Size = 1


@dataclass(frozen=True)
class Cell:
    settings: Json  # by the grid's keys
    config: RunConfig


@dataclass(frozen=True)
class Study:
    keys: list[str]
    cells: list[Cell]
    ranks: int = 1


def load_study(name: str | Path, overrides: Sequence[str] = ()) -> Study:
    """Overrides of `seeds`, `ranks` and `grid.KEY` change the study; any other changes its base."""
    path = find_config(name)
    settings = read_mapping(path)
    if settings.keys() & {*RunConfig.model_fields, "extends"}:
        raise InputError(f"{path} is a run config. A study names one as its `base`, and adds a `grid` and `seeds`.")
    changes = parse_overrides(overrides)
    own = {key: changes.pop(key) for key in StudyConfig.model_fields if key in changes}
    grid_changes = own.pop("grid", {})
    study = validate(StudyConfig, settings | own)
    grid = _dotted(study.grid) | _dotted(grid_changes)
    if clash := next((key for key in _dotted(changes) if key in grid), None):
        raise InputError(f"The grid sets {clash}. To change it, write grid.{clash}=[…].")
    if isinstance(study.base, str):
        base = read_settings(find_config(study.base, path.parent))
    else:
        base = inherit(study.base, path)
    return build_study(merge(base, changes), grid, study.seeds, study.exclude, study.ranks)


def build_study(
    base: Json, grid: Json, seeds: Sequence[int] | None, exclude: Sequence[Json] = (), ranks: int = 1
) -> Study:
    for key, instead in {"out_dir": "--out", "train.seed": "`seeds`"}.items():
        if key in grid:
            raise InputError(f"The grid cannot set {key}. Use {instead}.")
    axes = {key: values if isinstance(values, list) else [values] for key, values in grid.items()}
    rules = [_dotted(rule) for rule in exclude]
    if unknown := next((key for rule in rules for key in rule if key not in axes), None):
        raise InputError(f"`exclude` names {unknown}, which is not in the grid.")
    draws: Sequence[int | None] = seeds or [None]  # None keeps the base's seed
    count = math.prod(map(len, axes.values())) * len(draws)
    if count > MAX_RUNS:
        raise InputError(f"The study has {count:,} runs, and the limit is {MAX_RUNS:,}. Split it.")

    cells: dict[str, Cell] = {}
    # Seed by seed, so that a sweep that is cut short has covered the grid.
    for seed, *values in itertools.product(draws, *axes.values()):
        settings = dict(zip(axes, values, strict=True))
        if any(all(_matches(settings[key], wanted) for key, wanted in rule.items()) for rule in rules):
            continue
        try:
            config = validate(RunConfig, merge(base, nest(settings | ({} if seed is None else {"train.seed": seed}))))
        except InputError as error:
            where = ", ".join(f"{key}={value}" for key, value in settings.items())
            raise InputError(f"{error}\nThat is in the cell {where}. `exclude` leaves cells out.") from None
        cells.setdefault(config.model_dump_json(), Cell(settings, config))
    if not cells:
        raise InputError("The study has no runs. Give each key of the grid a value, and exclude less.")
    return Study(list(axes), list(cells.values()), ranks)


def _matches(value: Any, wanted: Any) -> bool:
    return value == wanted or (isinstance(wanted, list) and value in wanted)


def _dotted(settings: Any, prefix: str = "") -> Json:
    """Sections written as nested mappings, by dotted key. A value that is itself a mapping stays whole."""
    if not isinstance(settings, dict):
        raise InputError("The grid maps keys to lists, such as `optim.lr: [1e-3, 3e-3]`.")
    dotted: Json = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        is_section = isinstance(value, dict) and ("." not in key or key not in schema_keys(RunConfig))
        dotted |= _dotted(value, f"{key}.") if is_section else {key: value}
    return dotted
