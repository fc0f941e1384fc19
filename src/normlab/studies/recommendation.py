"""The recommended placement, learning rate and warmup, for the report, `forecast` and `advise` alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from normlab.configs.loading import validate, with_changes
from normlab.configs.parsing import read_mapping
from normlab.configs.schema import RunConfig
from normlab.runs.study_folder import ADVICE_FILE, LAUNCH_FILE
from normlab.studies.comparisons import Arm, Ranking, WarmupGroup, form_warmup_groups, grouped, label_of, rank_largest
from normlab.studies.evidence import Ladder, least_sizes, weak_evidence
from normlab.studies.findings import Findings, failure_sentences, interval
from normlab.studies.forecast import (
    Forecast,
    cost_of_caution,
    forecast_each,
    loss_ratio,
    outlook,
    read_rungs,
    rung_for_caution,
)
from normlab.studies.ladder import (
    Choice,
    Rung,
    as_variant,
    is_comparable,
    ladder_for,
    rate_settings,
    variants_of,
    without_rate_keys,
)
from normlab.studies.laws import Prediction
from normlab.studies.results import WARMUP, RunResult, full_name, shape_name
from normlab.training.costs import block_params
from normlab.util.console import counted, listed
from normlab.util.files import Json, read_json

Trust = Literal["sure", "likely", "unsure", "guess", "none"]
MOST_FAILURE_SENTENCES = 3

HOW_SURE = "How sure"
TIE = 0.005  # of the loss: among candidates this close, the one furthest from its edge wins
_TRUST_BY_SAFETY: dict[str, Trust] = {"safe": "sure", "untested": "likely"}
GUESS_EXPONENT = -0.4  # of the best rate in the parameters, at fixed tokens for each: Step Law's -0.713 + 0.307


@dataclass(frozen=True)
class Candidate:
    choice: Choice
    lr: float
    edge: Prediction
    loss: Prediction  # at that rate, as a ratio to one of the candidates
    rungs: list[Rung]

    @property
    def margin(self) -> float:
        """From the low end of the edge's interval, so that an uncertain forecast gains nothing."""
        return self.edge.low / self.lr


@dataclass(frozen=True)
class Recommendation:
    config: RunConfig | None  # what to launch; None if nothing can be recommended
    settings: Json | None  # those of the config that were chosen
    headline: str
    details: dict[str, str] = field(default_factory=dict)  # by their headings
    trust: Trust = "none"
    # The rest is for a planned run of a size that was not measured.
    forecasts: dict[str, Forecast] = field(default_factory=dict)  # by placement, with the recommended warmup
    candidates: list[Candidate] = field(default_factory=list)  # the recommended one first
    guess_reasons: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)

    @property
    def is_guess(self) -> bool:
        return bool(self.guess_reasons)

    @property
    def safety(self) -> str:
        forecast = self.forecasts.get(self.config.model.placement) if self.config else None
        return forecast.safety if forecast and not self.is_guess else "unknown"

    @property
    def too_close(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates[1:] if candidate.loss.low <= 1]

    @property
    def lines(self) -> list[str]:
        return [self.headline, *(f"{heading}: {text}" for heading, text in self.details.items())]

    def as_json(self) -> Json:
        entry: Json = {
            "settings": self.settings,
            "text": " ".join(self.lines),
            "is_guess": self.is_guess,
            "trust": self.trust,
        }
        if config := self.config:
            entry |= {"placement": config.model.placement, "lr": config.optim.lr}
            entry |= {"warmup_steps": config.schedule.warmup_steps}
        return entry


def recommend(findings: Findings) -> Recommendation:
    """For the largest size that was measured."""
    ranking = findings.ranking
    if ranking is None:
        return _without_arms(findings)
    leader = ranking.leader
    if not leader.has_learned:
        headline = f"No recommendation: nothing trained on every seed {_conditions(leader)}."
        advice = "Try lower learning rates, a longer warmup or more steps."
        return Recommendation(None, None, f"{headline} {advice}", {"What failed": _what_failed(findings, ranking)})
    warmup_group = next(warmup_group for warmup_group in findings.warmup_groups if leader in warmup_group.arms)
    trust, how_sure = _how_sure(ranking)
    untried = [
        name for name, count in (("learning rate", len(leader.runs)), ("warmup", len(warmup_group.arms))) if count == 1
    ]
    if untried:
        how_sure += f" No other {' or '.join(untried)} was tried with it."
    details = {
        "Why": _why(leader, warmup_group),
        HOW_SURE: how_sure,
        "What failed": _what_failed(findings, ranking),
    }
    config = leader.example.config
    what = _spelled(ranking.names[leader], config)
    if trust != "unsure":
        headline = f"Use {what}."
    elif ranking.differences:
        headline = f"Best so far: {what}."
    else:
        headline = f"It trains: {what}."
    return Recommendation(config, leader.settings, headline, details, trust)


def _spelled(name: str, config: RunConfig) -> str:
    steps = config.schedule.warmup_steps
    warmup = f"with {counted(steps, 'warmup step')}" if steps else "without warmup"
    return f"{name} at a learning rate of {config.optim.lr:g}, {warmup}"


def _without_arms(findings: Findings) -> Recommendation:
    if not findings.external:
        return Recommendation(None, None, "No recommendation: no run has finished.")
    headline = "No recommendation: the finished runs are other trainers', whose settings are unknown."
    failed = [f"{run.name} ({run.outcome})" for run in findings.external if run.has_failed]
    return Recommendation(None, None, headline, {"What failed": f"{listed(failed)}." if failed else "Nothing."})


def _conditions(arm: Arm) -> str:
    run = arm.example
    return f"at {shape_name(run.config.model)}, after {run.tokens:,} tokens, under {arm.conditions}"


def _why(leader: Arm, warmup_group: WarmupGroup) -> str:
    text = f"It reached a validation loss of {leader.loss:.3f} {_conditions(leader)}."
    bigram_loss = leader.example.summary.get("bigram_loss")
    if bigram_loss and leader.loss < bigram_loss:
        text += f" That is {1 - leader.loss / bigram_loss:.0%} under a bigram table's {bigram_loss:.3f}."
    low, high = leader.near_best_rates or (0, 0)
    if low < high:
        text += f" Learning rates from {low:g} to {high:g} come within 1% of its loss."
    if warmup_group.least_warmup is not None and warmup_group.least_warmup < leader.warmup:
        text += f" With {warmup_group.least_warmup:,} warmup steps it comes within 5%."
    if spiky := sum(run.outcome == "spiky" for run in leader.best_runs):
        text += f" It had loss spikes in {spiky} of {len(leader.best_runs)} seeds, and recovered."
    return text


def _how_sure(ranking: Ranking) -> tuple[Trust, str]:
    leader = ranking.leader
    seeds = len(leader.best_runs)
    if not ranking.differences:
        return "unsure", f"Nothing was compared with it. It trained on {seeds} of {counted(seeds, 'seed')}."
    every_seed = "both seeds" if seeds == 2 else f"all {seeds} seeds"
    reliable = {arm: gap for arm, gap in ranking.differences.items() if arm.has_learned}
    if seeds < 2 or any(gap.seeds < 2 for gap in reliable.values()):
        return "unsure", "Not sure: one shared seed cannot tell a lead from luck. Run three seeds."
    if tied := [ranking.names[arm] for arm, gap in reliable.items() if not gap.is_clear]:
        text = f"Not sure: it trained on {every_seed}, but is indistinguishable from {listed(tied)}. Add seeds."
        return "unsure", text
    if leader.loss >= (leader.example.bigram_loss or math.inf):
        return "unsure", "Not sure: it does no better than a table of counts of token pairs. Train for longer."
    unproven = [ranking.names[arm] for arm, gap in ranking.differences.items() if not gap.is_clear]
    is_sure = not unproven and all(len(arm.runs) > 1 for arm in ranking.arms)
    text = f"{'Sure' if is_sure else 'Fairly sure'} at this size and length. It trained on {every_seed}"
    if reliable:
        rival, gap = next(iter(reliable.items()))
        text += f", and leads {ranking.names[rival]}, the next best, by {interval(gap)}."
    else:
        text += ", and nothing else did."
    if unproven:
        text += f" So few seeds do not prove that {listed(unproven)} would fail more often."
    return "sure" if is_sure else "likely", text


def _what_failed(findings: Findings, ranking: Ranking) -> str:
    """First the arms of this size that no rate saved, then a count of every other failure."""
    names = {}
    for warmup_group in findings.warmup_groups:
        if warmup_group.best in ranking.names:
            for arm in warmup_group.arms:
                names[arm] = ranking.names[warmup_group.best]
                if WARMUP in arm.settings:
                    names[arm] += f" with {arm.warmup:,} warmup steps" if arm.warmup else " without warmup"
    sentences = failure_sentences(names)
    if len(sentences) > MOST_FAILURE_SENTENCES:
        sentences = [*sentences[:MOST_FAILURE_SENTENCES], "The tables show more that failed at every learning rate."]

    told = {run for arm in names if not arm.has_learned for runs in arm.runs.values() for run in runs.values()}
    others = [run for run in findings.every_run if run.has_failed and run not in told]
    if others:
        counts = [f"{counted(len(group), 'run')} of {_placement(group[0])}" for group in grouped(others, _placement)]
        kinds = " or ".join(sorted({run.outcome for run in others}))
        sentences.append(f"With other learning rates or settings, {listed(counts)} {kinds}.")
    failed = [run for run in findings.every_run if run.has_failed and run.summary.get("post_mortem")]
    if failed:
        sentences.append(_where_it_failed(next((run for run in failed if run in told), failed[0])))
    if crashes := sum(run.outcome == "crashed" for run in findings.every_run):
        sentences.append(f"{counted(crashes, 'run')} crashed.")
    return " ".join(sentences) or "Nothing."


def _where_it_failed(run: RunResult) -> str:
    return f"In {run.name}, the first sign was at {run.summary['post_mortem']['timeline'][0]}."


def _placement(run: RunResult) -> str:
    return "other trainers" if run.is_external else full_name(run.config.model)


def recommend_for(target: RunConfig, rungs: list[Rung]) -> Recommendation:
    """For a planned run: the best that was measured at its size, or else the best forecast, or else a guess."""
    choices = _choices_of(rungs)
    measured = {rung.arm: rung for rung in rungs if rung.arm and _is_the_target(rung, target, choices[id(rung)])}
    ranking = rank_largest(form_warmup_groups(list(measured)))
    if ranking and ranking.leader.has_learned:
        best = measured[ranking.leader]
        choice = choices[id(best)]
        return _planned(
            advised(target, best, choice, best.best_lr), choice, "It was the best of the runs of the planned size."
        )

    candidates = _candidates(target, rungs)
    if candidates:
        choice = candidates[0].choice
        config = advised(target, candidates[0].rungs[0], choice, candidates[0].lr)
    else:
        choice, config = _guess(target, rungs)
    name = config.model.placement
    own, others = _own_and_others(rungs, name)
    if not any(rung.has_learned for rung in own):
        reason = "no small run learned" if rungs else "no run fitted in the budget"
        return _planned(
            config, choice, guess_reasons=[f"{reason}, so these are the planned run's own settings, with a warmup"]
        )

    forecasts = forecast_each(rungs, config)[0]
    guess_reasons = weak_evidence(Ladder.of(own, config, others))
    if not candidates:
        reasons = forecasts[name].reason.split("; ") if forecasts[name].kind != "estimate" else []
        guess_reasons = list(dict.fromkeys([*reasons, *guess_reasons])) or ["no configuration finished enough sizes"]
    doubts = [doubt for doubt in forecasts[name].doubts if doubt not in guess_reasons]
    recommendation = _planned(
        config, choice, "It has the lowest forecast loss at a learning rate that should train.", guess_reasons
    )
    details = recommendation.details | ({"Doubts": f"{'; '.join(doubts)}."} if doubts else {})
    trust: Trust = "guess" if guess_reasons else _TRUST_BY_SAFETY.get(forecasts[name].safety, "unsure")
    return replace(
        recommendation, trust=trust, details=details, forecasts=forecasts, candidates=candidates, doubts=doubts
    )


def recommend_for_advice(runs: list[RunResult]) -> Recommendation | None:
    """For the run that was planned, if these runs are the whole ladder of one call of `advise`."""
    folders = {run.path.resolve().parent for run in runs}
    if len(folders) != 1 or not all(run.has_folder for run in runs):
        return None
    (folder,) = folders
    launch = folder.parent / LAUNCH_FILE
    if not ((folder.parent / ADVICE_FILE).is_file() and launch.is_file()):
        return None
    if len(runs) != read_json(folder.parent / ADVICE_FILE, 1)["runs"]:
        return None
    target = validate(RunConfig, read_mapping(launch), {"is_stored": True})
    return recommend_for(target, read_rungs([str(folder)], [], target)[0])


def _planned(config: RunConfig, choice: Choice, why: str = "", guess_reasons: Sequence[str] = ()) -> Recommendation:
    model = config.model
    settings = choice.settings | {"optim.lr": config.optim.lr, WARMUP: config.schedule.warmup_steps}
    what = _spelled(label_of(choice.settings | {"model.placement": full_name(model)}, [WARMUP]), config)
    details = {
        "For": f"{shape_name(model)}, on {config.tokens:,} tokens.",
        "Why": f"It is a guess, because {'; '.join(guess_reasons)}." if guess_reasons else why,
    }
    headline = f"A guess: {what}." if guess_reasons else f"Use {what}."
    return Recommendation(
        config, settings, headline, details, "guess" if guess_reasons else "likely", guess_reasons=list(guess_reasons)
    )


def _is_the_target(rung: Rung, target: RunConfig, choice: Choice) -> bool:
    """It may differ in what is recommended: the choice and the learning rate."""
    model = target.model
    cell = model.n_layer, model.d_model, model.mlp_width, target.tokens, target.train.batch_size
    return rung.cell == cell and set(ladder_for([rung], target)[1]) <= choice.settings.keys()


def _own_and_others(rungs: list[Rung], placement: str) -> tuple[list[Rung], list[Rung]]:
    own = [rung for rung in rungs if rung.config.model.placement == placement]
    return own, [rung for rung in rungs if rung.config.model.placement != placement]


def advised(target: RunConfig, rung: Rung | None, choice: Choice, lr: float) -> RunConfig:
    """The target with that choice. Its placement may be a row that only the rung's config has."""
    changes = rate_settings(target, lr) | choice.settings
    changes[WARMUP] = min(choice.warmup, target.train.steps - 1)
    if rung and (rows := rung.config.model.model_dump()["custom_placements"]):
        changes["model.custom_placements"] = rows
    return with_changes(target.model_copy(update={"deepspeed": without_rate_keys(target.deepspeed)}), changes)


def _choices_of(rungs: list[Rung]) -> dict[int, Choice]:
    """By each rung's `id`. Its variant has the comparable settings in which its placement's runs differ."""
    choices = {}
    for own in grouped(rungs, lambda rung: rung.config.model.placement):
        for rung, settings in zip(own, variants_of(own), strict=True):
            variant = as_variant({key: value for key, value in settings.items() if is_comparable(key)})
            choices[id(rung)] = Choice(rung.config.model.placement, rung.warmup, variant)
    return choices


def _ladders(target: RunConfig, rungs: list[Rung]) -> dict[Choice, list[Rung]]:
    """Each choice that learned at enough sizes, with its rungs. Longer warmups come first."""
    choices = _choices_of(rungs)
    ladders = {}
    for own in grouped(rungs, lambda rung: choices[id(rung)].name):
        choice = choices[id(own[0])]
        learned = [rung for rung in ladder_for(own, target)[0] if rung.has_learned]
        by_warmup = {alike[0].warmup: alike for alike in grouped(learned, lambda rung: rung.warmup)}
        least = least_sizes(learned, target)
        # Other trainers' ladders often have another warmup at each size. Then only the target's own is a choice.
        if len(by_warmup) > 2 and all(len(alike) < least for alike in by_warmup.values()):
            by_warmup = {target.schedule.warmup_steps: learned}
        for warmup, alike in by_warmup.items():
            if len(alike) >= least and warmup < target.train.steps:
                ladders[choice._replace(warmup=warmup)] = alike
    return dict(sorted(ladders.items(), key=lambda item: (-item[0].warmup, item[0].name)))


def _candidates(target: RunConfig, rungs: list[Rung]) -> list[Candidate]:
    """Those that have a forecast, the best first. Their losses are ratios to its."""
    found = {}
    targets = {}
    for choice, arm in _ladders(target, rungs).items():
        own, others = _own_and_others(rungs, choice.placement)
        targets[choice] = advised(target, arm[0], choice, target.optim.lr)
        forecast = outlook(own, targets[choice], others)
        if forecast.launch_lr and forecast.kind == "estimate":
            found[choice] = forecast, arm

    def compared_with(reference: Choice) -> list[Candidate]:
        compared = []
        for choice, (forecast, arm) in found.items():
            ratio = loss_ratio(arm, found[reference][1], targets[choice], is_same_warmup=False)
            edge = forecast.laws["max_usable_lr"]
            if ratio and edge and forecast.launch_lr:
                cost = _cost_of_caution(forecast, arm) / _cost_of_caution(*found[reference])
                compared.append(Candidate(choice, forecast.launch_lr, edge, ratio.times(cost), arm))
        return sorted(compared, key=lambda candidate: candidate.loss.value)

    if not found:
        return []
    ranked = compared_with(max(found, key=lambda choice: len(found[choice][1])))
    tied = [candidate for candidate in ranked if candidate.loss.value <= (1 + TIE) * ranked[0].loss.value]
    winner = max(tied, key=lambda candidate: candidate.margin).choice
    return sorted(compared_with(winner), key=lambda candidate: candidate.choice != winner)


def _cost_of_caution(forecast: Forecast, arm: list[Rung]) -> float:
    best = forecast.laws["best_lr"]
    if not (best and forecast.launch_lr):
        return 1.0
    return cost_of_caution(rung_for_caution(arm), forecast.launch_lr / best.value)


def _guess(target: RunConfig, rungs: list[Rung]) -> tuple[Choice, RunConfig]:
    """The best arm of the highest rung, with a rate off its edge, carried to the target by a published law."""
    learned = [rung for rung in rungs if rung.has_learned]
    if not learned:
        warmup = target.schedule.warmup_steps or max([target.train.steps // 50, *(rung.warmup for rung in rungs)])
        choice = Choice(target.model.placement, warmup)
        return choice, advised(target, None, choice, target.optim.lr)
    highest = [rung for rung in learned if rung.shape == learned[-1].shape]
    best = min(highest, key=lambda rung: rung.best_loss * (1 if rung.warmup else 1 + 2 * TIE))
    rate = min(best.best_lr, (best.edge or best.best_lr) / 2)
    if not (target.model.mup or best.config.model.proxy_width):
        rate *= (block_params(target.model) / best.params) ** GUESS_EXPONENT
    choice = _choices_of(rungs)[id(best)]
    return choice, advised(target, best, choice, float(f"{rate:.2g}"))
