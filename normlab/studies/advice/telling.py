"""The advice in words: for the terminal, for advice.html and for advice.json."""

import base64
from dataclasses import dataclass
from pathlib import Path

import jinja2

from normlab.common.plotting import as_svg
from normlab.common.storage import Json
from normlab.common.tables import Table, number
from normlab.studies.advice.budget import Budget
from normlab.studies.advice.choosing import Candidate, Decision
from normlab.studies.advice.design import Choice, Design
from normlab.studies.advice.hardware import Hardware
from normlab.studies.forecast.figure import edge_figure
from normlab.studies.forecast.laws import CONFIDENCE
from normlab.studies.forecast.rungs import Rung, block_params
from normlab.studies.forecast.text import EDGE_NOTE, interval, wrapped
from normlab.studies.report.naming import full_name

NAMED_RIVALS = 2
_TEMPLATE = Path(__file__).with_name("advice.html")
_SAFETY = {
    "safe": "The rate lies below the edge's interval, and forecasts this far from their ladder have succeeded.",
    "untested": "The rate lies below the edge's interval, but the doubts below keep it from being called safe.",
    "too_low": "The rate may be too low: on the ladder, runs this far below their best rate did not learn.",
}


@dataclass(frozen=True)
class Advice:
    decision: Decision
    rungs: list[Rung]
    dropped: dict[str, str]  # by placement, why
    untried: list[str]  # placements for which the budget had no room
    crashed: list[str]
    runs: int
    budget: Budget
    spent_s: float
    settling_s: float | None  # the budget that would settle it; None if this one has, or none would
    hardware: str

    @property
    def is_guess(self) -> bool:
        return bool(self.decision.guess_reasons)

    @property
    def headline(self) -> str:
        config = self.decision.config
        warmup = config.schedule.warmup_steps
        what = f"{full_name(config.model)} at rate {config.optim.lr:g}, "
        what += f"with {warmup:,} warmup steps" if warmup else "without warmup"
        return f"A guess: {what}" if self.is_guess else f"Train {what}"

    @property
    def subject(self) -> str:
        config = self.decision.config
        model = config.model
        return (
            f"For {model.n_layer} blocks of width {model.d_model} ({block_params(model):,} parameters in the blocks) "
            f"on {config.tokens:,} tokens, with {model.init_scheme} init, {model.norm} and {config.optim.name}."
        )

    @property
    def findings(self) -> list[str]:
        """What the advice rests on, a sentence each."""
        decision = self.decision
        sentences = []
        if self.is_guess:
            sentences.append(f"It is a guess, because {'; '.join(decision.guess_reasons)}.")
        if decision.candidates:
            best = decision.candidates[0]
            edge = interval(best.edge.value, best.edge.low, best.edge.high)
            sentences.append(f"The edge is forecast at {edge}, {best.margin:.1f} times the rate.")
        if decision.safety in _SAFETY:
            sentences.append(_SAFETY[decision.safety])
        if close := decision.too_close:
            others = f", and {len(close) - NAMED_RIVALS} more" if len(close) > NAMED_RIVALS else ""
            named = ", ".join(_named(each.choice) for each in close[:NAMED_RIVALS])
            sentences.append(f"Its loss is too close to call against that of {named}{others}.")
        sentences += [f"{name} was dropped: {reason}." for name, reason in self.dropped.items()]
        if self.settling_s:
            effect = "would settle it" if self.is_guess else "would leave fewer doubts"
            sentences.append(f"The same command with --budget {self.budget.spell(self.settling_s)} {effect}.")
        return sentences

    @property
    def doubts(self) -> list[str]:
        doubts = list(self.decision.doubts)
        if self.untried:
            doubts.append(f"the budget had no room to try {', '.join(self.untried)}")
        if self.crashed:
            doubts.append(
                f"{len(self.crashed)} run(s) crashed, and the same command tries them again: {self.crashed[0]}"
            )
        return doubts

    @property
    def cost(self) -> str:
        return f"{self.runs} runs took {self.budget.spell(self.spent_s)} of {self.budget}, on {self.hardware}."

    def candidates_table(self) -> Table | None:
        def row(candidate: Candidate) -> list[str]:
            edge, loss = candidate.edge, candidate.loss
            behind = f"{loss.value - 1:+.1%} ({loss.low - 1:+.1%} to {loss.high - 1:+.1%})"
            if candidate is self.decision.candidates[0]:
                behind = "advised"
            rates = [f"{candidate.lr:g}", interval(edge.value, edge.low, edge.high)]
            return [candidate.choice.placement, str(candidate.choice.warmup), *rates, behind, str(len(candidate.rungs))]

        header = ["placement", "warmup", "rate", f"edge ({CONFIDENCE:.0%} interval)", "loss at that rate", "rungs"]
        return Table(header, list(map(row, self.decision.candidates))) if self.decision.candidates else None

    def rungs_table(self) -> Table:
        def row(rung: Rung) -> list[str]:
            edge = number(rung.edge, ".2g")
            return [
                "{} × {}".format(*rung.shape),
                f"{rung.tokens:,}",
                rung.config.model.placement,
                str(rung.warmup),
                str(rung.seeds),
                f"{rung.best_lr:g}" if rung.has_learned else "none learned",
                f"≥ {edge}" if rung.edge and not rung.failing_lr else edge,
                f"{rung.best_loss:.3f}",
                number(rung.bigram_loss, ".3f"),
            ]

        header = [
            "blocks × width",
            "tokens",
            "placement",
            "warmup",
            "seeds",
            "best rate",
            "edge",
            "loss",
            "bigram loss",
        ]
        ordered = sorted(self.rungs, key=lambda rung: (-rung.tokens, -rung.shape[1], -rung.shape[0], rung.best_loss))
        return Table(header, list(map(row, ordered)))

    def as_json(self) -> Json:
        decision, config = self.decision, self.decision.config
        return {
            "placement": config.model.placement,
            "lr": config.optim.lr,
            "warmup_steps": config.schedule.warmup_steps,
            "safety": decision.safety,
            "is_guess": self.is_guess,
            "margin": decision.candidates[0].margin if decision.candidates else None,
            "spent_s": self.spent_s,
            "budget_s": self.budget.seconds,
            "settling_budget": self.budget.spell(self.settling_s) if self.settling_s else None,
            "runs": self.runs,
            "doubts": decision.guess_reasons + self.doubts,
            "dropped": self.dropped,
            "candidates": [
                {"placement": each.choice.placement, "warmup_steps": each.choice.warmup, "lr": each.lr}
                | {"edge": each.edge.as_json(), "loss_ratio": each.loss.as_json()}
                for each in decision.candidates
            ],
        }

    def as_text(self) -> str:
        table = self.candidates_table()
        sentences = [self.subject, *self.findings]
        if self.doubts:
            sentences.append(f"Doubts: {'; '.join(self.doubts)}.")
        blocks = [table.as_text(), ""] if table else []
        return "\n".join([*blocks, f"{self.headline}.", *map(wrapped, [*sentences, self.cost])])

    def as_html(self, launch: str) -> str:
        """`launch` is the text of launch.yaml, so that the page can be handed on by itself."""
        figure = None
        if self.decision.forecasts:
            figure = base64.b64encode(as_svg(edge_figure(self.decision.forecasts, self.decision.config))).decode()
        environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
        template = environment.from_string(_TEMPLATE.read_text(encoding="utf-8"))
        return template.render(advice=self, figure=figure, launch=launch, edge_note=EDGE_NOTE)


def _named(choice: Choice) -> str:
    return (
        f"{choice.placement} with {choice.warmup} warmup steps"
        if choice.warmup
        else f"{choice.placement} without warmup"
    )


def describe_plan(design: Design, hardware: Hardware, budget: Budget, settling_s: float) -> str:
    """What `--dry-run` prints."""
    stages = design.plan(hardware, budget.seconds)
    clock = Budget(1, counts_gpus=False)
    rows = [
        [
            *(stage.size.name, f"{stage.size.params:,}", f"{stage.size.tokens:,}"),
            *(f"{stage.size.settings[key]:,}" for key in ("train.steps", "train.batch_size")),
            *(
                str(stage.arms),
                str(stage.seeds),
                f"{stage.runs:.0f}",
                clock.spell(stage.run_s),
                budget.spell(stage.cost),
            ),
        ]
        for stage in stages
    ]
    header = ["rung", "parameters", "tokens", "steps", "batch", "arms", "seeds", "runs", "a run takes", "cost"]
    sentences = [
        f"Expected cost: {budget.spell(sum(stage.cost for stage in stages))} of {budget}, on {hardware.name} with "
        f"{hardware.ranks} rank(s) a run. The speed is assumed; the real ladder climbs as far as its timed runs allow.",
        f"An arm is one of {', '.join(design.placements)}, with 0 or {design.warmup} warmup steps.",
    ]
    if stages:
        reach = block_params(design.target.model) / stages[-1].size.params
        sentences.append(f"The target has {reach:,.1f} times the parameters of the highest rung.")
    if len(stages) < 3:
        sentences.append("A forecast needs three rungs, so the advice would be a guess.")
    if settling_s > budget.seconds:
        sentences.append(f"About {budget.spell(settling_s)} would leave the fewest doubts.")
    table = [Table(header, rows).as_text(), ""] if rows else []
    return "\n".join([*table, *map(wrapped, sentences)])
