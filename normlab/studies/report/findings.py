"""What the runs show, in plain sentences."""

from collections.abc import Iterable
from dataclasses import dataclass

from normlab.studies.report.arms import (
    Arm,
    Contest,
    Family,
    comparison_basis,
    distinguishing_keys,
    form_arms,
    form_contests,
    form_families,
    grouped,
    label_of,
)
from normlab.studies.report.naming import renaming_notes, with_common_spellings, with_distinct_placements
from normlab.studies.report.runs import WARMUP, Run, RunSet
from normlab.studies.report.statistics import Difference

CONDITION_KEYS = ("model.init", "model.norm")
_SIZE_KEYS = (WARMUP, "model.n_layer", "model.d_model")


@dataclass
class Findings:
    runs: list[Run]
    keys: list[str]
    arms: list[Arm]
    contests: list[Contest]
    families: list[Family]
    answer: list[str]
    warnings: list[str]
    is_searched: bool

    @property
    def best(self) -> Arm | None:
        """The lowest loss among the arms that share the first one's tokens: losses on others mean something else."""
        tokens = [comparison_basis(arm.example)["data"] for arm in self.arms]
        comparable = [arm for arm, own in zip(self.arms, tokens, strict=True) if own == tokens[0]]
        return min(comparable, key=lambda arm: arm.loss, default=None)


def conclude(found: RunSet) -> Findings:
    runs = with_distinct_placements(with_common_spellings(found.runs, found.grid_keys))
    keys = distinguishing_keys(runs, found.grid_keys)
    arms, repeats = form_arms(runs, keys)
    contests = form_contests(arms)
    families = form_families(arms)
    answer = [*_on_warmup(families), *(line for contest in contests for line in _on_contest(contest))]
    warnings = [*_warnings(found, arms, repeats), *renaming_notes(found.runs, runs)]
    return Findings(
        runs, keys, arms, contests, families, answer or ["No run has finished."], warnings, found.is_searched
    )


def listed(names: Iterable[str], most: int = 6) -> str:
    unique = list(dict.fromkeys(names))
    quoted = [f"({name})" if "," in name and len(unique) > 1 else name for name in unique]
    *first, last = quoted if len(quoted) <= most else [*quoted[: most - 1], f"{len(quoted) - most + 1} more"]
    return f"{', '.join(first)} and {last}" if first else last


def title_of(contest: Contest) -> str:
    leader, model = contest.leader, contest.leader.example.config.model
    shared = {key: leader.settings[key] for key in contest.shared_keys}
    parts = [
        f"With {leader.warmup} warmup steps" if leader.warmup else "Without warmup",
        f"at {model.n_layer} blocks of width {model.d_model}",
        label_of(shared, (*_SIZE_KEYS, *CONDITION_KEYS)),
        f"under {leader.conditions}" if len({arm.conditions for arm in contest.arms}) == 1 else "",
    ]
    return ", ".join(filter(None, parts))


def interval(difference: Difference) -> str:
    if difference.seeds < 2:
        return f"{difference.mean:.3f}"
    span = f"{difference.low:.3f} to {difference.high:.3f}"
    return f"{difference.mean:.3f}, {100 * difference.confidence:.3g}% interval {span}"


def _on_contest(contest: Contest) -> Iterable[str]:
    parts = contest.by_conditions
    yield from (f"{title_of(part)}: {_result(part)}{_failures(part)}" for part in parts)
    if parts:
        yield f"{title_of(contest)}, over every init and norm: {_result(contest)}"
    else:
        yield f"{title_of(contest)}: {_result(contest)}{_failures(contest)}"


def _name(arm: Arm, contest: Contest) -> str:
    if len({each.conditions for each in contest.arms}) == 1:
        return arm.label(contest.shared_keys)
    return f"{arm.label([*contest.shared_keys, *CONDITION_KEYS])} under {arm.conditions}"


def _result(contest: Contest) -> str:
    leader, differences = contest.leader, contest.differences
    name, result = _name(leader, contest), f"a validation loss of {leader.loss:.3f} at rate {leader.best_rate:g}"
    if not leader.has_learned:
        return f"nothing learned on every seed; the best was {name}, with {result}."
    if not differences:
        return f"{name} reaches {result}, and has no rival."
    if contest.winner:
        rival, gap = next(iter(differences.items()))
        return f"{name} wins, with {result}. Next is {_name(rival, contest)}, behind by {interval(gap)}."
    if any(gap.seeds < 2 for gap in differences.values()):
        return f"{name} is lowest, with {result}, but one shared seed cannot name a winner."
    level = listed(_name(arm, contest) for arm, gap in differences.items() if not gap.is_clear)
    return f"{name} is lowest, with {result}, but is indistinguishable from {level} on {len(leader.best_runs)} seeds."


def _failures(contest: Contest) -> str:
    sentences = []
    for group in grouped((arm for arm in contest.arms if not arm.has_learned), _fate):
        sentences.append(f" {listed(_name(arm, contest) for arm in group)} {_fate(group[0])}.")
    return "".join(sentences)


def _fate(arm: Arm) -> str:
    runs = [run for at_rate in arm.runs.values() for run in at_rate.values()]
    if any(run.has_learned for run in runs):
        return "learned on some seeds only"
    if any(run.outcome == "undecided" for run in runs):
        return "had not passed the unigram loss by the end"
    return " or ".join(sorted({run.outcome for run in runs}, reverse=True)) + " in every run"


def _on_warmup(families: list[Family]) -> Iterable[str]:
    tried = [family for family in families if len(family.arms) > 1 and family.arms[0].warmup == 0]
    for group in grouped(tried, lambda family: family.best.conditions):
        for family in group:
            bare, best, least = family.arms[0], family.best, family.least_warmup
            subject = f"Under {best.conditions}, {best.label([WARMUP, *CONDITION_KEYS])}"
            losses = f"its best loss is {bare.loss:.3f} without, and " + ", ".join(
                f"{arm.loss:.3f} with {arm.warmup} steps" for arm in family.arms[1:]
            )
            seeds = " (one seed)" * (len(bare.best_runs) == 1)
            if least is None:
                yield f"{subject} did not learn on every seed with any warmup that was tried."
            else:
                yield f"{subject} {'needs' if least else 'does not need'} warmup at these rates: {losses}{seeds}."


def _warnings(found: RunSet, arms: list[Arm], repeats: list[Run]) -> Iterable[str]:
    grounds = [comparison_basis(arm.example) for arm in arms]
    if differing := [name for name in (grounds[0] if grounds else ()) if len({each[name] for each in grounds}) > 1]:
        yield f"The runs differ in {listed(differing)}. Their losses cannot be compared, so they do not compete."
    for edge in ("lowest", "highest"):
        if at_edge := [arm.label() for arm in arms if arm.edge == edge]:
            yield f"The best rate is the {edge} one tried, at the grid's edge, for {listed(at_edge)}. Extend the grid."
    if len(arms) > 1 and (untuned := [arm.label() for arm in arms if len(arm.runs) == 1]):
        who = "each arm" if len(untuned) == len(arms) else listed(untuned)
        yield f"Only one rate was tried for {who}, so the result may not hold at their best rates."
    yield from found.warnings()
    if repeats:
        yield f"Left out of the means, as repeats of a run's settings and seed: {listed(r.name for r in repeats)}."
