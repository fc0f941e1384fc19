"""The rungs that speak for a target, and the laws that are fitted to them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from normlab.configs.schema import RunConfig
from normlab.studies.forecast.laws import RATE, Law, Point, Prediction, Quantity, fit
from normlab.studies.forecast.rungs import Rung, ladder_for, smallest_first
from normlab.studies.forecast.sizing import params_at
from normlab.studies.report.arms import grouped

Measure = Callable[[Rung], float | None]


@dataclass(frozen=True)
class Ladder:
    """One placement's."""

    rungs: list[Rung]  # smallest first
    target: RunConfig
    differences: list[str]  # the keys in which its recipe is not the target's
    too_short: list[Rung]  # left out, since nothing of their size and length beat the bigram table
    peers: list[list[Rung]]  # the other placements' ladders

    @classmethod
    def of(cls, rungs: list[Rung], target: RunConfig, others: Sequence[Rung] = ()) -> "Ladder":
        own, differences = ladder_for(smallest_first(rungs), target)
        peers = [ladder_for(each, target)[0] for each in grouped(others, lambda rung: rung.config.model.placement)]
        everyone = [*own, *(rung for peer in peers for rung in peer)]
        evidence = {rung.cell for rung in everyone if rung.beats_bigram is not False}
        kept = [rung for rung in own if rung.cell in evidence]
        if len({rung.shape for rung in kept}) < 3:
            return cls(own, target, differences, [], peers)
        too_short = [rung for rung in own if rung.cell not in evidence]
        peers = [[rung for rung in peer if rung.cell in evidence] for peer in peers]
        return cls(kept, target, differences, too_short, peers)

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

        def points(rungs: list[Rung]) -> list[Point]:
            return [point_of(r, self.target, measure(r), has_bounds and r.failing_lr is None) for r in rungs]

        peer_laws = [fit(points(peer), quantity) for peer in self.peers]
        return fit(points(self.rungs), quantity, [law.scatter for law in peer_laws if law])

    def predict(self, measure: Measure, quantity: Quantity = RATE) -> Prediction | None:
        law = self.law(measure, quantity)
        return law.predict(target_point(self.target)) if law else None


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
