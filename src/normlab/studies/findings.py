"""What the runs show, in plain sentences."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from normlab.runs.records import NO_VERDICT
from normlab.studies.comparisons import (
    Arm,
    Comparison,
    Ranking,
    WarmupGroup,
    comparison_basis,
    distinguishing_keys,
    form_arms,
    form_comparisons,
    form_warmup_groups,
    grouped,
    label_of,
    rank_largest,
    trend_against,
)
from normlab.studies.results import (
    WARMUP,
    RunResult,
    RunSet,
    renaming_notes,
    shape_name,
    with_common_spellings,
    with_distinct_placements,
)
from normlab.studies.statistics import Difference
from normlab.util.console import counted, listed

CONDITION_KEYS = ("model.init", "model.norm")
_SIZE_KEYS = (WARMUP, "model.n_layer", "model.d_model", "model.proxy_width")


@dataclass
class Findings:
    runs: list[RunResult]
    keys: list[str]
    arms: list[Arm]
    comparisons: list[Comparison]
    warmup_groups: list[WarmupGroup]
    answer: list[str]
    warnings: list[str]
    is_searched: bool
    external: list[RunResult] = field(default_factory=list)  # of other trainers; they are in no arm

    @property
    def every_run(self) -> list[RunResult]:
        return self.runs + self.external

    @cached_property
    def ranking(self) -> Ranking | None:
        """None if no run of normlab's has finished."""
        return rank_largest(self.warmup_groups)

    @property
    def best(self) -> Arm | None:
        """Within the largest size: the most reliable arm, and of those the one with the lowest loss."""
        return self.ranking.leader if self.ranking else None


def conclude(found: RunSet) -> Findings:
    runs = with_distinct_placements(with_common_spellings(found.runs, found.grid_keys))
    keys = distinguishing_keys(runs, found.grid_keys)
    arms, repeats = form_arms(runs, keys)
    comparisons = form_comparisons(arms)
    warmup_groups = form_warmup_groups(arms)
    answer = [
        *warmup_sentences(warmup_groups),
        *(line for comparison in comparisons for line in _on_comparison(comparison)),
    ]
    if not answer and not found.external:
        answer = ["No run has finished."]
    findings = Findings(runs, keys, arms, comparisons, warmup_groups, answer, [], found.is_searched, found.external)
    if findings.ranking:
        findings.warnings += _doubts(findings.ranking)
    findings.warnings += [*_warnings(found, arms, repeats), *renaming_notes(found.runs, runs)]
    return findings


def title_of(comparison: Comparison) -> str:
    leader = comparison.leader
    model = leader.example.config.model
    shared = {key: leader.settings[key] for key in comparison.shared_keys}
    parts = [
        f"With {counted(leader.warmup, 'warmup step')}" if leader.warmup else "Without warmup",
        f"at {shape_name(model)}",
        label_of(shared, (*_SIZE_KEYS, *CONDITION_KEYS)),
        f"under {leader.conditions}" if len({arm.conditions for arm in comparison.arms}) == 1 else "",
    ]
    return ", ".join(filter(None, parts))


def interval(difference: Difference) -> str:
    if difference.seeds < 2:
        return f"{difference.mean:.3f}"
    span = f"{difference.low:.3f} to {difference.high:.3f}"
    return f"{difference.mean:.3f}, {100 * difference.confidence:.3g}% interval {span}"


def failure_of(arm: Arm) -> str:
    """Such as "stalled in 2 of 3 seeds", at the arm's best rate."""
    seeds = "seeds" if len(arm.best_runs) > 1 else "seed"
    where = " even at its best learning rate" if len(arm.runs) > 1 else ""
    verdicts = arm.failed_verdicts.replace(NO_VERDICT, f"had {NO_VERDICT}")
    return f"{verdicts} in {len(arm.failed_runs)} of {len(arm.best_runs)} {seeds}{where}"


def failure_sentences(names: dict[Arm, str]) -> list[str]:
    """A sentence for each way in which some of these arms failed."""
    groups = grouped((arm for arm in names if not arm.has_learned), failure_of)
    return [f"{listed(names[arm] for arm in group)} {failure_of(group[0])}." for group in groups]


def _on_comparison(comparison: Comparison) -> Iterable[str]:
    for part in comparison.by_conditions or [comparison]:
        failures = failure_sentences({arm: _name(arm, part) for arm in part.arms})
        yield " ".join([f"{title_of(part)}: {_result(part)}", *failures])
    if comparison.by_conditions:
        yield f"{title_of(comparison)}, over every init and norm: {_result(comparison)}"


def _name(arm: Arm, comparison: Comparison) -> str:
    if len({each.conditions for each in comparison.arms}) == 1:
        return arm.name(comparison.shared_keys)
    return f"{arm.name([*comparison.shared_keys, *CONDITION_KEYS])} under {arm.conditions}"


def _result(comparison: Comparison) -> str:
    leader = comparison.leader
    name = _name(leader, comparison)
    result = f"a validation loss of {leader.loss:.3f} at learning rate {leader.best_rate:g}"
    if not leader.has_learned:
        return f"nothing learned on every seed; the best was {name}, with {result}."
    if not comparison.differences:
        return f"{name} reaches {result}, and has no rival."
    reliable = {arm: gap for arm, gap in comparison.differences.items() if arm.has_learned}
    if not reliable:
        verb = "wins" if comparison.winner else "leads"
        return f"{name} {verb}, with {result}: it alone trained on every seed."
    if any(gap.seeds < 2 for gap in reliable.values()):
        return f"{name} leads, with {result}, but one shared seed cannot name a winner."
    if tied := [_name(arm, comparison) for arm, gap in reliable.items() if not gap.is_clear]:
        seeds = len(leader.best_runs)
        return f"{name} leads, with {result}, but is indistinguishable from {listed(tied)} on {seeds} seeds."
    rival, gap = next(iter(reliable.items()))
    verb = "wins" if comparison.winner else "leads"
    return f"{name} {verb}, with {result}. Next is {_name(rival, comparison)}, behind by {interval(gap)}."


def warmup_sentences(warmup_groups: list[WarmupGroup]) -> Iterable[str]:
    tried = [
        warmup_group
        for warmup_group in warmup_groups
        if len(warmup_group.arms) > 1 and warmup_group.arms[0].warmup == 0
    ]
    for group in grouped(tried, lambda warmup_group: warmup_group.best.conditions):
        yield from map(_warmup_sentence, group)


def _warmup_sentence(warmup_group: WarmupGroup) -> str:
    bare, *warmed = warmup_group.arms
    subject = f"Under {warmup_group.best.conditions}, {warmup_group.best.name([WARMUP, *CONDITION_KEYS])}"
    if warmup_group.least_warmup is None:
        return f"{subject} did not learn on every seed with any warmup that was tried."
    need = "needs" if warmup_group.least_warmup else "does not need"
    with_warmup = ", ".join(f"{arm.loss:.3f} with {arm.warmup} steps" for arm in warmed)
    sentence = (
        f"{subject} {need} warmup at these learning rates: its best loss is {bare.loss:.3f} without, and {with_warmup}"
    )
    if len(bare.best_runs) == 1:
        sentence += " (one seed)"
    if not bare.has_learned:
        sentence += f". Without warmup it {failure_of(bare)}"
    return f"{sentence}."


def _doubts(ranking: Ranking) -> Iterable[str]:
    """Signs that the runs were too short to compare."""
    leader = ranking.leader
    name = ranking.names[leader]
    bigram_losses = [loss for run in leader.best_runs if (loss := run.summary.get("bigram_loss"))]
    if bigram_losses and leader.loss >= min(bigram_losses):
        yield (
            f"The best result, {leader.loss:.3f}, does not beat a bigram count table, which scores "
            f"{min(bigram_losses):.3f}. Such runs show only how fast a model learns pairs of tokens. Train for longer."
        )
    trends = {arm: trend_against(leader, arm) for arm in ranking.differences if arm.has_learned}
    changes = []
    if overtaken := [ranking.names[arm] for arm, trend in trends.items() if trend == "overtaken"]:
        changes.append(f"{name} passed {listed(overtaken)} only late in training")
    if closing := [ranking.names[arm] for arm, trend in trends.items() if trend == "closing"]:
        changes.append(f"{listed(closing)} had made up over half of the gap to {name} late in training")
    if changes:
        yield f"The ranking was still changing: {', and '.join(changes)}. Longer runs may rank them otherwise."


def _warnings(found: RunSet, arms: list[Arm], repeats: list[RunResult]) -> Iterable[str]:
    bases = [comparison_basis(arm.example) for arm in arms]
    differing = [name for basis in bases for name in basis if basis[name] != bases[0][name]]
    if differing:
        yield f"The runs differ in {listed(differing)}. Their losses cannot be compared, so they do not compete."
    for edge in ("lowest", "highest"):
        if at_edge := [arm.name() for arm in arms if arm.grid_end == edge]:
            yield (
                f"The best learning rate is the {edge} one tried, at the grid's end, for {listed(at_edge)}. "
                "Extend the grid."
            )
    if len(arms) > 1 and (untuned := [arm.name() for arm in arms if len(arm.runs) == 1]):
        who = "each configuration" if len(untuned) == len(arms) else listed(untuned)
        yield f"Only one learning rate was tried for {who}, so the result may not hold at their best learning rates."
    yield from found.warnings()
    if repeats:
        yield f"Left out of the means, as repeats of a run's settings and seed: {listed(r.name for r in repeats)}."
