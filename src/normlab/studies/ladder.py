"""A ladder of smaller models: the sizes that lead up to a planned run, and what each size's runs have shown."""

import functools
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean, geometric_mean
from typing import NamedTuple

import numpy as np

from normlab.configs.model_schema import ModelConfig
from normlab.configs.phases import FROM_STEP, lay_out
from normlab.configs.schema import RunConfig
from normlab.studies.comparisons import USABLE_SHARE, Arm, distinguishing_keys, form_arms, grouped, label_of
from normlab.studies.identity import resolved_settings
from normlab.studies.results import RunSet, with_common_spellings, with_distinct_placements
from normlab.training.costs import block_params
from normlab.util.files import Json, Settings

LEAST_WIDTH = 8
LEAST_STEPS = 400  # a shorter run hardly gets past the bigram table
LEAST_BATCH_TOKENS = 16_384  # a smaller batch is no quicker, so a rung's is not cut below it
MOST_HALVINGS = 24
TOKENS_PER_PARAM = 20  # the most that a proxy trains on, as in Chinchilla. Overtraining each would keep the ladder low

_SIZE = {f"model.{key}" for key in ("n_layer", "d_model", "n_head", "n_kv_head", "d_ff", "d_ff_multiple")}
_TIMING = {"schedule.decay_steps", "schedule.drop_every"}  # these go with the steps
_FREE = _SIZE | _TIMING | {"train.steps", "optim.lr", "schedule.min_lr", "model.placement", "data.max_tokens"}
_RECIPE = ("model.", "optim.", "schedule.", "train.batch_size", "train.precision", "train.document_mask", "data.")
_AXES = ("train.batch_size", "schedule.warmup_steps")  # of the law, beside the size and the tokens
# With another of these, a ladder is about another question.
DECISIVE = ("model.init", "model.norm", "model.mup", "model.proxy_width", "optim.name")


@dataclass(frozen=True)
class Size:
    """A rung, by the settings in which it differs from its target."""

    name: str
    params: int
    tokens: int
    settings: Settings


Variant = tuple[tuple[str, str], ...]  # further settings, each with its value as JSON


class Choice(NamedTuple):
    """What is compared, apart from the learning rate."""

    placement: str
    warmup: int
    variant: Variant = ()

    @property
    def settings(self) -> Settings:
        further = {key: json.loads(value) for key, value in self.variant}
        return {"model.placement": self.placement, "schedule.warmup_steps": self.warmup} | further

    @property
    def name(self) -> str:
        """Without the warmup, such as "pre, qk_norm=head"."""
        return label_of(self.settings, ["schedule.warmup_steps"])


def as_variant(settings: Settings) -> Variant:
    return tuple((key, json.dumps(value)) for key, value in sorted(settings.items()))


def is_comparable(key: str) -> bool:
    """Whether runs that differ in this setting compete: they are of one size, and their losses mean the same."""
    fixed = {*_FREE, *_AXES, "model.proxy_width", "model.seq_len"}
    return key.startswith(_RECIPE) and not key.startswith("data.") and key not in fixed and not key.endswith("_sha256")


def shape_settings(model: ModelConfig, n_layer: int, d_model: int) -> Settings:
    """Heads keep their size as nearly as they can, and the MLP its proportion."""
    counts = [count for count in range(1, d_model // 2 + 1) if d_model % (2 * count) == 0] or [1]
    n_head = min(counts, key=lambda count: abs(math.log(d_model / count / _width_per_head(model))))
    shape: Settings = {
        "n_layer": n_layer,
        "d_model": d_model,
        "n_head": model.n_head if d_model == model.d_model else n_head,
    }
    if model.n_kv_head:
        shape["n_kv_head"] = shape["n_head"] // math.gcd(shape["n_head"], model.n_head // model.n_kv_head)
    if model.d_ff:
        shape["d_ff"] = max(round(model.d_ff * d_model / model.d_model), 1)
    return shape


def _width_per_head(model: ModelConfig) -> int:
    """The head size, unless `head_dim` gives another."""
    return model.d_model // model.n_head


def params_at(model: ModelConfig, n_layer: int, d_model: int) -> int:
    """The non-embedding parameters that the model would have at that depth and width."""
    return _params(model.model_copy(update=shape_settings(model, n_layer, d_model)).model_dump_json())


@functools.cache
def _params(model_json: str) -> int:
    return block_params(ModelConfig.model_validate_json(model_json))


def smaller_sizes(target: RunConfig, ranks: int = 1) -> list[Size]:
    """Largest first, each with about half the parameters of the last, and the target's tokens for each parameter."""
    model = target.model
    whole = params_at(model, model.n_layer, model.d_model)
    sizes: list[Size] = []
    for halvings in range(1, MOST_HALVINGS + 1):
        n_layer, d_model = _shape(model, 0.5**halvings)
        params = params_at(model, n_layer, d_model)
        if params > 0.75 * (sizes[-1].params if sizes else whole):
            continue
        batch_size = _batch_size(target, params / whole, ranks)
        steps = round(target.train.steps * params / whole * target.train.batch_size / batch_size)
        steps = max(steps, min(LEAST_STEPS, target.train.steps))
        settings = {f"model.{key}": value for key, value in shape_settings(model, n_layer, d_model).items()}
        settings |= _timing(target, steps, batch_size, ranks)
        sizes.append(Size(f"L{n_layer}-d{d_model}", params, _tokens_of(target, settings), settings))
    return sizes


def proxy_sizes(target: RunConfig, ranks: int = 1, tokens_per_param: int = TOKENS_PER_PARAM) -> list[Size]:
    """Largest first. Each keeps the target's depth, head size, grouping of queries and MLP ratio."""
    model = target.model
    group = model.n_head // model.kv_heads
    counts = {round(model.kv_heads * 0.5 ** (halvings / 2)) for halvings in range(1, MOST_HALVINGS + 1)}
    sizes = []
    for kv_heads in sorted(counts - {0, model.kv_heads}, reverse=True):
        d_model = kv_heads * group * _width_per_head(model)
        d_ff = model.mlp_width * d_model / model.d_model
        unit = min(2 ** max(int(math.log2(d_ff / 16)), 0), 64)  # round, and within 3% of the ratio
        shape: Settings = {"n_layer": model.n_layer, "d_model": d_model, "n_head": kv_heads * group}
        shape |= {"n_kv_head": model.n_kv_head and kv_heads, "d_ff": max(round(d_ff / unit), 1) * unit}
        shape |= {"proxy_width": model.proxy_width or model.d_model}
        params = _params(model.model_copy(update=shape).model_dump_json())

        tokens = min(target.tokens, tokens_per_param * params)
        batch_size = _batch_size(target, tokens / target.tokens, 1)
        if batch_size < target.train.batch_size:
            batch_size = min(2 ** round(math.log2(batch_size)), target.train.batch_size)  # to divide among GPUs
        batch_size = math.ceil(batch_size / ranks) * ranks
        steps = round(target.train.steps * tokens / target.tokens * target.train.batch_size / batch_size)
        steps = max(steps, min(LEAST_STEPS, target.train.steps))
        settings = {f"model.{key}": value for key, value in shape.items()}
        settings |= _timing(target, steps, batch_size, ranks)
        sizes.append(Size(f"L{model.n_layer}-d{d_model}-proxy", params, _tokens_of(target, settings), settings))
    return sizes


def _timing(target: RunConfig, steps: int, batch_size: int, ranks: int) -> Settings:
    """The schedule's parts and the phases keep their shares of the run, and the phases' batches their proportions."""
    share = steps / target.train.steps
    given = {key: getattr(target.schedule, key) for key in ("decay_steps", "drop_every")}
    settings: Settings = {f"schedule.{key}": max(round(value * share), 1) for key, value in given.items() if value}
    phases: list[Settings] = []
    for phase in target.train.phases:
        earliest = phases[-1][FROM_STEP] + 1 if phases else 2
        scaled = phase | {FROM_STEP: max(round(phase[FROM_STEP] * share), earliest), "train.micro_batch_size": None}
        if own := phase.get("train.batch_size"):
            scaled["train.batch_size"] = math.ceil(own * batch_size / target.train.batch_size / ranks) * ranks
        phases.append(scaled)
    if phases:
        settings["train.phases"] = [phase for phase in phases if phase[FROM_STEP] <= steps]
    return settings | {"train.steps": steps, "train.batch_size": batch_size}


def _tokens_of(target: RunConfig, settings: Settings) -> int:
    phases = lay_out(settings.get("train.phases", []), settings["train.batch_size"], target.model.seq_len)
    return sum(phase.steps_until(settings["train.steps"]) * phase.batch_size * phase.seq_len for phase in phases)


def _shape(model: ModelConfig, share: float) -> tuple[int, int]:
    """Depth and width shrink alike. The width is rounded first, and the depth makes up for it."""
    wanted = model.d_model * share ** (1 / 3)
    unit = _width_per_head(model) if wanted >= 4 * _width_per_head(model) else LEAST_WIDTH
    d_model = min(max(round(wanted / unit) * unit, LEAST_WIDTH), model.d_model)
    n_layer = round(model.n_layer * share * (model.d_model / d_model) ** 2)
    least_depth = min(2, model.n_layer)
    if n_layer < least_depth:
        n_layer = least_depth
        wanted = model.d_model * math.sqrt(share * model.n_layer / n_layer)
        d_model = min(max(round(wanted / 4) * 4, LEAST_WIDTH), model.d_model)
    return min(n_layer, model.n_layer), d_model


def _batch_size(target: RunConfig, share: float, ranks: int) -> int:
    """Batch and steps shrink alike, so that a small rung still has many steps."""
    own = target.train.batch_size
    least = min(own, math.ceil(LEAST_BATCH_TOKENS / target.model.seq_len))
    wanted = max(own * math.sqrt(share), least)
    unit = math.lcm(ranks, 8) if wanted > max(least, 32) else ranks
    return max(round(wanted / unit), 1) * unit


def run_settings() -> Settings:
    """What a rung's runs do otherwise than the target, whatever their size."""
    return {
        "train.micro_batch_size": None,
        "train.eval_every": 0,
        "train.recover": False,
        "checkpoint.keep_every": None,
        "train.skip_steps": [],
        "train.max_minutes": None,
        "monitor.sample_tokens": 0,
        "monitor.profile_steps": [],
        "checkpoint.keep": 1,
    }


def rate_settings(target: RunConfig, rate: float) -> Settings:
    """The schedule keeps its shape: its floor moves with the peak."""
    return {"optim.lr": rate, "schedule.min_lr": rate * (target.schedule.min_lr / target.optim.lr)}


def without_rate_keys(deepspeed: Settings) -> Settings:
    """A DeepSpeed file may restate the rate and the warmup, and would then contradict new ones."""
    return {key: value for key, value in deepspeed.items() if key not in ("optimizer", "scheduler")}


def without_batch_keys(deepspeed: Settings) -> Settings:
    """The same for a rung, which changes the batch too."""
    restated = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    return {key: value for key, value in without_rate_keys(deepspeed).items() if key not in restated}


def recipe_of(config: RunConfig) -> Settings:
    """The settings that can move the edge, but for the size and the placement."""
    return {
        key: value
        for key, value in (resolved_settings(config) | {"model.proxy_width": config.model.proxy_width}).items()
        if key.startswith(_RECIPE)
        and key not in _FREE
        and not key.startswith(("model.custom_placements.", "data.validation"))
    }


@dataclass(frozen=True)
class Rung:
    config: RunConfig
    params: int  # without the embeddings
    seeds: int  # that both the best rate and the edge have
    lowest_lr: float  # that was tried
    too_low_lr: float | None  # the highest rate below the best at which a run did not learn
    best_lr: float
    best_loss: float
    max_usable_lr: float | None  # None: no rate learned on every seed
    failing_lr: float | None  # None: the edge lies above the grid
    edge: float | None  # where the worst seed's gain crosses the line, between `failing_lr` and the rate below it
    best_is_inside: bool
    init_grad_norm: float
    residual_peak: float  # at the largest usable rate
    tokens: int = 0  # 0: the config's
    bigram_loss: float | None = None
    smooth_best_lr: float | None = None  # the low point of a parabola through the best rate and its neighbours
    has_assumed_warmup: bool = False  # its table does not say, so it is taken to be the target's
    has_assumed_init: bool = False
    losses: dict[float, float] = field(
        default_factory=dict
    )  # by rate: `best_loss`, plus what the same seeds lose there

    ignored_columns: tuple[str, ...] = ()  # of its table: they alone tell some of its rows apart
    arm: Arm | None = field(default=None, compare=False, repr=False)  # its runs

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokens", self.tokens or self.config.tokens)
        object.__setattr__(self, "smooth_best_lr", self.smooth_best_lr or self.best_lr)

    @property
    def shape(self) -> tuple[int, int]:
        return self.config.model.n_layer, self.config.model.d_model

    @property
    def cell(self) -> tuple[int, ...]:
        """What it shares with the other placements' and warmups' rungs of its size and length."""
        return *self.shape, self.config.model.mlp_width, self.tokens, self.config.train.batch_size

    @property
    def warmup(self) -> int:
        return self.config.schedule.warmup_steps

    @property
    def has_learned(self) -> bool:
        """On every seed, at its best rate."""
        return self.edge is not None

    @property
    def beats_bigram(self) -> bool | None:
        return None if self.bigram_loss is None else self.best_loss < self.bigram_loss

    @classmethod
    def of(cls, arm: Arm) -> "Rung":
        usable = arm.max_usable_rate
        config = arm.example.config
        # It lies above `usable` where only the lower rates were repeated on more seeds.
        passing = max(arm.passing_rates, default=None)
        failing = min((rate for rate in arm.runs if passing and rate > passing), default=None)
        slow = [
            rate
            for rate, runs in arm.runs.items()
            if rate < arm.best_rate and not all(run.has_learned for run in runs.values())
        ]
        norms = [run.init_grad_norm for run in arm.best_runs if not math.isnan(run.init_grad_norm)]
        losses = _paired_losses(arm)
        return cls(
            config=config,
            params=block_params(config.model),
            seeds=min(len(arm.best_runs), len(arm.runs[passing or arm.best_rate])),
            lowest_lr=min(arm.runs),
            too_low_lr=max(slow, default=None),
            best_lr=arm.best_rate,
            best_loss=arm.loss,
            max_usable_lr=usable,
            failing_lr=failing,
            edge=_crossing(arm, passing, failing) if passing and failing else passing,
            best_is_inside=arm.has_learned and len(arm.runs) > 1 and arm.grid_end is None,
            init_grad_norm=geometric_mean(norms) if norms and all(norm > 0 for norm in norms) else math.nan,
            residual_peak=float(np.max([run.residual_peak for run in arm.runs[usable or arm.best_rate].values()])),
            tokens=arm.example.tokens,
            bigram_loss=arm.example.bigram_loss,
            smooth_best_lr=_low_point(arm, losses),
            losses=losses,
            arm=arm,
        )

    def as_json(self) -> Json:
        model = self.config.model
        about = {"placement": model.placement, "init": model.init_scheme, "embed_std": model.embed_std}
        if self.has_assumed_init:
            about |= {"init": "", "embed_std": None}
        about |= {"warmup_steps": self.config.schedule.warmup_steps, "steps": self.config.train.steps}
        hidden = (
            "config",
            "best_is_inside",
            "losses",
            "arm",
            "ignored_columns",
            "has_assumed_init",
            "has_assumed_warmup",
        )
        figures = {key: value for key, value in vars(self).items() if key not in hidden}
        about |= {"n_layer": model.n_layer, "d_model": model.d_model}
        return about | figures | {"batch_size": self.config.train.batch_size}


def _paired_losses(arm: Arm) -> dict[float, float]:
    best = arm.scores[arm.best_rate]
    return {
        rate: arm.loss + fmean(score - best.get(seed, arm.loss) for seed, score in scores.items())
        for rate, scores in sorted(arm.scores.items())
    }


def _low_point(arm: Arm, losses: dict[float, float]) -> float:
    """Beside a cliff there is no parabola, and the best rate stands."""
    rates = list(losses)
    place = rates.index(arm.best_rate)
    three = rates[max(place - 1, 0) : place + 2]
    if len(three) < 3 or any(rate in three for rate, _ in arm.failed):
        return arm.best_rate
    logs = np.log(three) - math.log(arm.best_rate)
    curvature, slope, _ = np.polyfit(logs, [losses[rate] for rate in three], 2)
    if curvature < 1e-9:
        return arm.best_rate
    return arm.best_rate * math.exp(np.clip(-slope / (2 * curvature), logs[0], logs[2]))


def _crossing(arm: Arm, usable: float, failing: float) -> float:
    best = arm.runs[arm.best_rate]

    def worst_share(rate: float) -> float:
        return min(run.gain / max(best.get(seed, arm.example).gain, 1e-9) for seed, run in arm.runs[rate].items())

    above, below = worst_share(usable), max(worst_share(failing), 0.0)
    way = (above - USABLE_SHARE) / (above - below) if above >= USABLE_SHARE > below else 0.0
    return usable * (failing / usable) ** way


def rungs_of(found: RunSet) -> list[Rung]:
    """Smallest first."""
    runs = with_distinct_placements(with_common_spellings(found.runs, found.grid_keys))
    arms, _ = form_arms(runs, distinguishing_keys(runs, found.grid_keys))
    return smallest_first(map(Rung.of, arms))


def smallest_first(rungs: Iterable[Rung]) -> list[Rung]:
    return sorted(rungs, key=lambda rung: (rung.params, rung.config.model.n_layer, rung.tokens))


def variants_of(rungs: list[Rung]) -> list[Settings]:
    """For each rung, the settings in which some of them differ, beside the size, placement, batch and warmup."""
    recipes = [recipe_of(rung.config) for rung in rungs]
    keys = dict.fromkeys(key for recipe in recipes for key in recipe if key not in _AXES)
    varied = [key for key in keys if any(recipe.get(key) != recipes[0].get(key) for recipe in recipes)]
    return [{key: recipe.get(key) for key in varied} for recipe in recipes]


def are_proxies(rungs: list[Rung], target: RunConfig) -> bool:
    """Whether each stands for the target's own depth and width."""
    model = target.model
    shape = model.n_layer, model.proxy_width or model.d_model
    return all((rung.config.model.n_layer, rung.config.model.proxy_width) == shape for rung in rungs)


def ladder_for(rungs: list[Rung], target: RunConfig) -> tuple[list[Rung], list[str]]:
    """Of one placement's rungs, those whose recipe is nearest the target's, and the keys in which it still differs."""

    def fixed(config: RunConfig) -> Settings:
        return {key: value for key, value in recipe_of(config).items() if key not in _AXES}

    wanted = fixed(target)

    def differing(ladder: list[Rung]) -> list[str]:
        recipe = fixed(ladder[0].config)
        if are_proxies(ladder, target):
            recipe["model.proxy_width"] = wanted["model.proxy_width"]
        return [key for key in wanted | recipe if wanted.get(key) != recipe.get(key)]

    def distance(ladder: list[Rung]) -> tuple:
        keys = differing(ladder)
        return sum(key in DECISIVE for key in keys), len(keys), not are_proxies(ladder, target), -len(ladder)

    ladder = min(grouped(rungs, lambda rung: repr(fixed(rung.config))), key=distance)
    return ladder, differing(ladder)
