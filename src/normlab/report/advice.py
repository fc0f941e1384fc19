"""The advice in words: for the terminal and for advice.html."""

import base64
import math
from pathlib import Path

import jinja2

from normlab.report.forecast import EDGE_NOTE, edge_figure, interval, launch_yaml, rungs_csv
from normlab.runs.study_folder import ADVICE_FILE, LAUNCH_FILE
from normlab.studies.advice_plan import Budget, Design, Hardware, Stage
from normlab.studies.advise import FORMAT_VERSION, PAGE_FILE, RUNGS_FILE, Advice, advice_output
from normlab.studies.comparisons import label_of
from normlab.studies.ladder import Choice, Rung, variants_of
from normlab.studies.laws import CONFIDENCE
from normlab.studies.recommendation import Candidate
from normlab.training.costs import block_params
from normlab.util.console import Table, number, wrapped
from normlab.util.files import Settings, write_json
from normlab.util.plotting import as_svg

NAMED_RIVALS = 2
_TEMPLATE = Path(__file__).with_name("web") / "advice.html"
_SAFETY = {
    "safe": "The learning rate lies below the limit's interval, and forecasts that reach this far have succeeded.",
    "untested": "The learning rate lies below the limit's interval, but the doubts below keep it from being safe.",
    "too_low": "The learning rate may be too low: smaller runs this far below their best one did not learn.",
}


def write_advice(advice: Advice, out: Path) -> str:
    """Writes the config to launch, the page, the table and the JSON. Returns what the terminal shows."""
    output = advice_output(out)
    page = AdvicePage(advice)
    headline = " ".join(advice.recommendation.headline.split())
    launch = f"# {headline} Safety: {advice.recommendation.safety}. See {PAGE_FILE}.\n"
    launch += launch_yaml(advice.config, advice.config.optim.lr, out / "launch")
    output.write(LAUNCH_FILE, launch)
    output.write(PAGE_FILE, page.as_html(launch))
    if advice.rungs:
        output.write(RUNGS_FILE, rungs_csv(advice.rungs))
    output.claim(ADVICE_FILE)
    write_json(out / ADVICE_FILE, advice.as_json(), FORMAT_VERSION)
    return f"{page.as_text()}\nThe page: {out / PAGE_FILE}\nThe config: {out / LAUNCH_FILE}"


class AdvicePage:
    def __init__(self, advice: Advice) -> None:
        self.advice = advice
        self.recommendation = advice.recommendation

    @property
    def subject(self) -> str:
        config = self.advice.config
        model = config.model
        return (
            f"For {model.n_layer} blocks of width {model.d_model} ({block_params(model):,} parameters in the blocks) "
            f"on {config.tokens:,} tokens, with {model.init_scheme} init, {model.norm} and {config.optim.name}."
        )

    @property
    def findings(self) -> list[str]:
        """What the advice rests on, a sentence each."""
        recommendation = self.recommendation
        sentences = []
        if self.recommendation.is_guess:
            sentences.append(f"It is a guess, because {'; '.join(recommendation.guess_reasons)}.")
        if recommendation.candidates:
            best = recommendation.candidates[0]
            edge = interval(best.edge.value, best.edge.low, best.edge.high)
            sentences.append(
                f"The largest usable learning rate is forecast at {edge}, {best.margin:.1f} times the learning rate."
            )
        if recommendation.safety in _SAFETY:
            sentences.append(_SAFETY[recommendation.safety])
        if close := recommendation.too_close:
            others = f", and {len(close) - NAMED_RIVALS} more" if len(close) > NAMED_RIVALS else ""
            named = ", ".join(_named(each.choice) for each in close[:NAMED_RIVALS])
            sentences.append(f"Its loss is too close to call against that of {named}{others}.")
        sentences += [f"{name} was dropped: {reason}." for name, reason in self.advice.dropped.items()]
        if self.advice.settling_s:
            effect = "would settle it" if self.recommendation.is_guess else "would leave fewer doubts"
            sentences.append(
                f"The same command with --budget {self.advice.budget.spell(self.advice.settling_s)} {effect}."
            )
        return sentences

    @property
    def cost(self) -> str:
        advice = self.advice
        return (
            f"{advice.runs} runs took {advice.budget.spell(advice.spent_s)} of {advice.budget}, on {advice.hardware}."
        )

    def candidates_table(self) -> Table | None:
        def row(candidate: Candidate) -> list[str]:
            edge, loss = candidate.edge, candidate.loss
            behind = f"{loss.value - 1:+.1%} ({loss.low - 1:+.1%} to {loss.high - 1:+.1%})"
            if candidate is self.recommendation.candidates[0]:
                behind = "advised"
            rates = [f"{candidate.lr:g}", interval(edge.value, edge.low, edge.high)]
            return [candidate.choice.name, str(candidate.choice.warmup), *rates, behind, str(len(candidate.rungs))]

        header = [
            "placement",
            "warmup",
            "learning rate",
            f"limit ({CONFIDENCE:.0%} interval)",
            "loss at that learning rate",
            "sizes",
        ]
        return Table(header, list(map(row, self.recommendation.candidates))) if self.recommendation.candidates else None

    def rungs_table(self) -> Table:
        def row(rung: Rung, variant: Settings) -> list[str]:
            edge = number(rung.edge, ".2g")
            return [
                "{} × {}".format(*rung.shape),
                f"{rung.tokens:,}",
                label_of({"model.placement": rung.config.model.placement} | variant),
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
            "best learning rate",
            "limit",
            "loss",
            "bigram loss",
        ]
        ordered = sorted(
            self.advice.rungs, key=lambda rung: (-rung.tokens, -rung.shape[1], -rung.shape[0], rung.best_loss)
        )
        return Table(header, list(map(row, ordered, variants_of(ordered))))

    def as_text(self) -> str:
        table = self.candidates_table()
        sentences = [self.subject, *self.findings]
        if self.advice.doubts:
            sentences.append(f"Doubts: {'; '.join(self.advice.doubts)}.")
        blocks = [table.as_text(), ""] if table else []
        return "\n".join([*blocks, self.recommendation.headline, *map(wrapped, [*sentences, self.cost])])

    def as_html(self, launch: str) -> str:
        """`launch` is the text of launch.yaml, so that the page can be handed on by itself."""
        figure = None
        if self.recommendation.forecasts:
            figure = base64.b64encode(as_svg(edge_figure(self.recommendation.forecasts, self.advice.config))).decode()
        environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
        template = environment.from_string(_TEMPLATE.read_text(encoding="utf-8"))
        return template.render(page=self, advice=self.advice, figure=figure, launch=launch, edge_note=EDGE_NOTE)


def _named(choice: Choice) -> str:
    return f"{choice.name} with {choice.warmup} warmup steps" if choice.warmup else f"{choice.name} without warmup"


def describe_plan(design: Design, hardware: Hardware, budget: Budget, settling_s: float) -> str:
    """What `--dry-run` prints."""
    stages = design.plan(hardware, budget.seconds)
    clock = Budget(1, counts_gpus=False)

    def cells(stage: Stage) -> dict[str, str]:
        config = design.example(stage.size)
        model = config.model
        return {
            "model": stage.size.name,
            "parameters": f"{stage.size.params:,}",
            "tokens": f"{stage.size.tokens:,}",
            "heads": f"{model.n_head}/{model.kv_heads}×{model.head_size}",
            "MLP": f"{model.mlp_width:,}",
            "steps": f"{config.train.steps:,}",
            "batch": f"{config.train.batch_size:,}",
            "GPUs" if hardware.memory_gb < math.inf else "ranks": str(stage.ranks),
            "configurations": str(stage.arms),
            "seeds": str(stage.seeds),
            "runs": f"{stage.runs:.0f}",
            "a run takes": clock.spell(stage.run_s),
            "cost": budget.spell(stage.cost),
        }

    rows = list(map(cells, stages))
    names = "; ".join(dict.fromkeys(choice.name for choice in design.choices))
    sentences = [
        f"Expected cost: {budget.spell(sum(stage.cost for stage in stages))} of {budget}, on {hardware.name}. It takes "
        f"about {clock.spell(sum(stage.clock_s for stage in stages))} on the clock, without any wait in a queue. "
        "The speed is assumed; the real ladder climbs as far as its timed runs allow.",
        f"A configuration has 0 or {design.warmup} warmup steps, and is one of: {names}.",
        "A model is named for its blocks and its width. Its heads are queries/keys×size.",
    ]
    are_proxies = bool(design.sizes[0].settings.get("model.proxy_width"))
    if are_proxies:
        sentences.append(
            f"Each is a proxy: it is scaled to behave as the target does at width {design.target.model.d_model:,}."
        )
    if stages:
        reach = block_params(design.target.model) / stages[-1].size.params
        sentences.append(f"The target has {reach:,.1f} times the parameters of the largest.")
    if len(stages) < (least := 2 if are_proxies else 3):
        sentences.append(f"A forecast needs {least} model sizes, so the advice would be a guess.")
    if settling_s > budget.seconds:
        sentences.append(f"About {budget.spell(settling_s)} would leave the fewest doubts.")
    table = [Table(list(rows[0]), [list(row.values()) for row in rows]).as_text(), ""] if rows else []
    return "\n".join([*table, *map(wrapped, sentences)])
