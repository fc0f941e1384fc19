"""The model sizes that speak for a planned run, and the reasons to refuse or doubt a forecast from them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace

from normlab.configs.model_schema import ModelConfig
from normlab.configs.schema import RunConfig
from normlab.studies.comparisons import grouped
from normlab.studies.ladder import (
    DECISIVE,
    TOKENS_PER_PARAM,
    Rung,
    Size,
    are_proxies,
    ladder_for,
    params_at,
    recipe_of,
    smallest_first,
)
from normlab.studies.laws import RATE, Law, Point, Prediction, Quantity, fit, of_proxies, predict_loss
from normlab.training.costs import block_params
from normlab.util.console import counted

Measure = Callable[[Rung], float | None]

# How far past its ladder a forecast has succeeded, along each axis: see the table in docs/results/findings.md.
TESTED_REACH = {"params": 4.5, "n_layer": 1.6, "d_model": 1.6, "tokens": 4.4, "steps": 4.4}
TESTED_SEEDS = 2
LEAST_RUNGS = 3
RUNGS = 4  # of a ladder that normlab designs: one more than a law needs, so that it can check itself
MAX_SPANS = 2.0  # in the log, a target may lie this many of the ladder's own spans beyond it
MAX_INTERVAL = 100.0  # high over low
FEWER_TOKENS = 3.0  # for each parameter: a ladder with this many times fewer than its target is in another regime
OTHER_BATCH = 2.0  # a target's batch may lie this far outside the ladder's
PROXY_SHORTFALL = 2 / 3  # a real model's limit may pass its proxy's by their ratio of widths to this power
SAME_PROPORTION = 0.1  # a narrow model's MLP cannot have a wide one's ratio exactly

_REACH_NAMES = {"params": "parameters", "n_layer": "depth", "d_model": "width", "tokens": "tokens", "steps": "steps"}


@dataclass(frozen=True)
class Ladder:
    """One placement's."""

    rungs: list[Rung]  # smallest first
    target: RunConfig
    differences: list[str]  # the keys in which its recipe is not the target's
    too_short: list[Rung]  # left out, since nothing of their size and length beat the bigram table

    @classmethod
    def of(cls, rungs: list[Rung], target: RunConfig, others: Sequence[Rung] = ()) -> "Ladder":
        """Other placements' rungs only show at which sizes a model can learn. They make no forecast surer."""
        own, differences = ladder_for(smallest_first(rungs), target)
        peers = [ladder_for(each, target)[0] for each in grouped(others, lambda rung: rung.config.model.placement)]
        everyone = [*own, *(rung for peer in peers for rung in peer)]
        evidence = {rung.cell for rung in everyone if rung.beats_bigram is not False}
        kept = [rung for rung in own if rung.cell in evidence]
        if len({rung.shape for rung in kept}) < least_sizes(own, target):
            return cls(own, target, differences, [])
        too_short = [rung for rung in own if rung.cell not in evidence]
        return cls(kept, target, differences, too_short)

    @property
    def warmups(self) -> list[int]:
        return sorted({rung.warmup for rung in self.rungs})

    @property
    def largest(self) -> list[Rung]:
        """The rungs of the largest size, at the warmup nearest the target's. The one most like the target is first."""
        wanted = self.target.schedule.warmup_steps
        top = [rung for rung in self.rungs if rung.params >= 0.98 * self.rungs[-1].params]
        warmup = min((rung.warmup for rung in top), key=lambda steps: abs(math.log((steps + 1) / (wanted + 1))))

        def unlikeness(rung: Rung) -> tuple[float, ...]:
            tokens = abs(math.log(rung.tokens / self.target.tokens))
            batch = abs(math.log(rung.config.train.batch_size / self.target.train.batch_size))
            return round(tokens, 2), batch, abs(math.log(rung.config.model.n_layer / self.target.model.n_layer))

        return sorted((rung for rung in top if rung.warmup == warmup), key=unlikeness)

    def law(self, measure: Measure, quantity: Quantity = RATE, has_bounds: bool = False) -> Law | None:
        """With `has_bounds`, a rung on which no rate failed gives only a lower bound."""
        return fit(self._points(measure, has_bounds), of_proxies(quantity) if self.has_proxies else quantity)

    def predict(self, measure: Measure) -> Prediction | None:
        law = self.law(measure)
        return law.predict(target_point(self.target)) if law else None

    def predict_loss(self) -> Prediction | None:
        points = self._points(lambda rung: rung.best_loss if rung.edge else None)
        return predict_loss(points, target_point(self.target))

    def with_shortfall(self, limit: Prediction) -> Prediction:
        """Proxies have failed sooner than each real model that was tried, so only the interval's top moves."""
        if not self.has_proxies:
            return limit
        return replace(limit, high=limit.high * reach_of(self).d_model ** PROXY_SHORTFALL)

    @property
    def has_proxies(self) -> bool:
        return are_proxies(self.rungs, self.target)

    def _points(self, measure: Measure, has_bounds: bool = False) -> list[Point]:
        return [point_of(r, self.target, measure(r), has_bounds and r.failing_lr is None) for r in self.rungs]


def least_sizes(rungs: list[Rung], target: RunConfig) -> int:
    return 2 if are_proxies(rungs, target) else LEAST_RUNGS


def point_of(rung: Rung, target: RunConfig, value: float | None, is_lower_bound: bool = False) -> Point:
    config = rung.config
    return Point(
        *rung.shape,
        value=value or math.nan,
        is_lower_bound=is_lower_bound,
        tokens=rung.tokens,
        batch_tokens=config.batch_tokens,
        warmup_steps=rung.warmup,
        bulk=rung.params / params_at(target.model, *rung.shape),
    )


def target_point(target: RunConfig) -> Point:
    model = target.model
    return Point(
        model.n_layer,
        model.d_model,
        tokens=target.tokens,
        batch_tokens=target.batch_tokens,
        warmup_steps=target.schedule.warmup_steps,
    )


@dataclass(frozen=True)
class Extrapolation:
    """The target's size over the ladder's largest."""

    params: float
    n_layer: float
    d_model: float
    steps: float
    tokens: float = 1.0


def reach_of(ladder: Ladder) -> Extrapolation:
    target, rungs = ladder.target, ladder.rungs
    return Extrapolation(
        params=block_params(target.model) / rungs[-1].params,
        n_layer=target.model.n_layer / max(rung.config.model.n_layer for rung in rungs),
        d_model=target.model.d_model / max(rung.config.model.d_model for rung in rungs),
        steps=target.train.steps / max(rung.config.train.steps for rung in rungs),
        tokens=target.tokens / max(rung.tokens for rung in rungs),
    )


def cheapest_ladder(sizes: list[Size], target: RunConfig) -> list[Size]:
    """Of `sizes`, smallest first: the lowest rungs whose top is within the tested reach, or else the nearest."""
    top = next((number for number, size in enumerate(sizes) if _is_within_reach(size, target)), len(sizes) - 1)
    end = max(top + 1, LEAST_RUNGS)
    return sizes[max(end - RUNGS, 0) : end]


def _is_within_reach(size: Size, target: RunConfig) -> bool:
    """Whether the step from this rung to the target is no longer than one that is tested."""
    reach = {key: getattr(target.model, key) / size.settings[f"model.{key}"] for key in ("n_layer", "d_model")}
    reach |= {"params": block_params(target.model) / size.params, "tokens": target.tokens / size.tokens}
    if size.settings.get("model.proxy_width"):
        return reach["tokens"] <= TESTED_REACH["tokens"]
    return all(factor <= TESTED_REACH[key] for key, factor in reach.items())


def refusals(ladder: Ladder) -> list[str]:
    """Each way in which the ladder is about another question than the target."""
    target = ladder.target
    theirs, ours = recipe_of(ladder.rungs[-1].config), recipe_of(target)
    reasons = [
        f"the small runs have {key}={theirs[key]}, and the planned run {ours[key]}"
        for key in ladder.differences
        if key in DECISIVE
    ]
    warmups, warmup = ladder.warmups, target.schedule.warmup_steps
    if warmup < warmups[0] or (len(warmups) == 1 and warmup != warmups[0]):
        listed = " and ".join(map(str, warmups[:3]))
        reasons.append(f"the small runs have schedule.warmup_steps={listed}, and the planned run {warmup}")
    count = len({rung.shape for rung in ladder.rungs})
    if ladder.has_proxies:
        return (
            reasons if count > 1 else [*reasons, "a forecast needs proxies of two sizes, and the small runs have one"]
        )
    if count < LEAST_RUNGS:
        reasons.append(f"a forecast needs three model sizes, and the small runs have {count}")
    for key in ("n_layer", "d_model"):
        sizes = [getattr(rung.config.model, key) for rung in ladder.rungs]
        wanted = getattr(target.model, key)
        span = (max(sizes) / min(sizes)) ** MAX_SPANS
        if not min(sizes) / span <= wanted <= max(sizes) * span:
            spanned = f"from {min(sizes)} to {max(sizes)}" if span > 1 else f"of {sizes[0]} alone"
            reasons.append(f"small runs with model.{key} {spanned} cannot speak for {wanted}")
    return reasons


def weak_evidence(ladder: Ladder) -> list[str]:
    """Why its runs may be too short to say anything of the target's."""
    rungs, target = ladder.rungs, ladder.target
    doubts = []
    if behind := {rung.cell for rung in rungs if rung.beats_bigram is False}:
        sizes = {rung.cell for rung in rungs}
        doubts.append(f"{len(behind)} of the {len(sizes)} model sizes do not beat a bigram count table")
    theirs = max(rung.tokens / rung.params for rung in rungs)
    ours = target.tokens / block_params(target.model)
    if min(ours, TOKENS_PER_PARAM) > FEWER_TOKENS * theirs:  # the reach in tokens is a doubt of its own
        doubts.append(f"the small runs have at most {theirs:.3g} tokens a parameter, and the planned run {ours:.3g}")
    return doubts


def doubts_about(ladder: Ladder, law: Prediction | None) -> list[str]:
    """Each way in which this forecast goes beyond those that have succeeded."""
    rungs, target = ladder.rungs, ladder.target
    doubts = weak_evidence(ladder)
    if any(rung.beats_bigram is None for rung in rungs):
        doubts.append("the small runs have no bigram_loss, so they are not known to beat a bigram count table")
    if any(rung.has_assumed_warmup for rung in rungs):
        doubts.append("the table has no warmup_steps, so its runs are only assumed to have the planned run's warmup")
    if ladder.has_proxies:
        doubts.append(
            "the small runs are proxies, narrow models scaled to act as the wide one, "
            "whose limits were too low, by up to 8 times, on the real models that they were checked against"
        )
        doubts += _unlike_the_target(rungs[-1].config.model, target.model)
    reach = asdict(reach_of(ladder))
    beyond = [key for key, limit in TESTED_REACH.items() if reach[key] > 1.01 * limit]
    if ladder.has_proxies:
        beyond = [key for key in beyond if key not in ("params", "d_model")]
    doubts += [
        f"the planned run has {reach[key]:,.1f} times the small runs' {_REACH_NAMES[key]}, "
        f"and up to {TESTED_REACH[key]:g} times has been tested"
        for key in beyond
        if key != "steps" or "tokens" not in beyond
    ]
    batches = [rung.config.train.batch_size for rung in rungs]
    if not min(batches) / OTHER_BATCH <= target.train.batch_size <= max(batches) * OTHER_BATCH:
        doubts.append(f"the planned run's batch of {target.train.batch_size} is far from that of the small runs")
    if target.schedule.warmup_steps > ladder.warmups[-1]:
        doubts.append(f"the longest warmup of the small runs is {ladder.warmups[-1]} steps")
    if ladder.differences:
        names = ["a plug-in's code" if key.endswith("_sha256") else key for key in ladder.differences]
        doubts.append(f"the planned run differs from the small runs in {', '.join(dict.fromkeys(names))}")
    if min(rung.seeds for rung in rungs) < TESTED_SEEDS:
        doubts.append("small runs with one seed are weak evidence, since another seed can move a limit twofold")
    if failed := {rung.cell for rung in rungs if rung.edge is None}:
        doubts.append(f"on {counted(len(failed), 'model size')} no learning rate learned on every seed")
    if law and law.holdout_ratio is None:
        doubts.append("there are too few model sizes to check the forecast on the largest")
    return doubts


def _unlike_the_target(proxy: ModelConfig, target: ModelConfig) -> list[str]:
    """A proxy's scaling makes up for its width alone."""
    theirs, ours = _proportions(proxy), _proportions(target)
    return [
        f"the largest proxy's {name} is {theirs[name]:.3g}, and the planned run's {ours[name]:.3g}"
        for name in ours
        if not math.isclose(theirs[name], ours[name], rel_tol=SAME_PROPORTION)
    ]


def _proportions(model: ModelConfig) -> dict[str, float]:
    return {
        "head size": model.head_size,
        "number of query heads for each key head": model.n_head / model.kv_heads,
        "MLP ratio": model.mlp_width / model.d_model,
    }
