"""The advice in words: for the terminal and for advice.html."""

import base64
import math
import shlex
from collections.abc import Sequence
from pathlib import Path

from normlab.report.answer import Answer, launch_command, render
from normlab.report.forecast import edge_figure, interval, launch_yaml, rungs_csv
from normlab.runs.study_folder import ADVICE_FILE, LAUNCH_FILE
from normlab.studies.advice_plan import Budget, Design, Hardware, Stage
from normlab.studies.advise import FORMAT_VERSION, PAGE_FILE, RUNGS_FILE, Advice, advice_output, planned_cost
from normlab.studies.comparisons import label_of
from normlab.studies.ladder import Rung, variants_of
from normlab.studies.recommendation import Candidate
from normlab.studies.results import WARMUP, full_name, shape_name
from normlab.training.costs import block_params
from normlab.util.console import Table, counted, number, wrapped
from normlab.util.files import Settings, write_json
from normlab.util.plotting import as_svg

NAMED_RIVALS = 3
MORE_HEADROOM = 2  # a tied choice with this many times the headroom is pointed out
_SAFETY = {
    "safe": "Launch it. Its learning rate lies below the forecast limit, and forecasts that reach this far have held.",
    "untested": "It will probably train, since its learning rate lies well below the one at which runs are forecast to "
    "fail. But that forecast is unproven here (see Reasons for doubt), so watch the first steps.",
    "too_low": "The learning rate may be too low: small runs this far below their best one did not learn.",
    "uncertain": "It may fail, since its learning rate lies within the interval of the forecast limit. Train with "
    "train.recover=true, or lower the learning rate.",
}


def write_advice(advice: Advice, out: Path, arguments: Sequence[str] = ()) -> str:
    """Writes the config to launch, the page, the table and the JSON. Returns what the terminal shows.

    `arguments` are those of the command, which the page repeats with a larger budget.
    """
    output = advice_output(out)
    page = AdvicePage(advice, out, arguments)
    headline = " ".join(advice.recommendation.headline.split())
    launch = f"# {headline} {PAGE_FILE} says how far to trust that.\n"
    launch += launch_yaml(advice.config, advice.config.optim.lr, out / "launch")
    output.write(LAUNCH_FILE, launch)
    output.write(PAGE_FILE, page.as_html(launch))
    if advice.rungs:
        output.write(RUNGS_FILE, rungs_csv(advice.rungs))
    output.claim(ADVICE_FILE)
    write_json(out / ADVICE_FILE, advice.as_json(), FORMAT_VERSION)
    return f"{page.as_text()}\nThe page: {out / PAGE_FILE}\nTo launch it: {launch_command(out / LAUNCH_FILE)}"


class AdvicePage:
    def __init__(self, advice: Advice, out: Path, arguments: Sequence[str] = ()) -> None:
        self.out = out
        self.arguments = arguments
        self.advice = advice
        self.recommendation = advice.recommendation

    @property
    def subject(self) -> str:
        config = self.advice.config
        model = config.model
        return (
            f"Advice for a planned run of {shape_name(model)} "
            f"({block_params(model):,} parameters in the blocks) on {config.tokens:,} tokens, "
            f"with {model.init_scheme} init, {model.norm} and {config.optim.name}."
        )

    @property
    def answer(self) -> Answer:
        recommendation = self.recommendation
        commands = {"To launch it": launch_command(self.out / LAUNCH_FILE)}
        if self.advice.is_worth_settling and self.arguments:
            commands["To be surer first"] = self._command_with_more_budget()
        details = {"Why": self._why(), "Alternatives": self._alternatives()}
        details = {heading: text for heading, text in details.items() if text}
        headline, trust = recommendation.headline, recommendation.trust
        return Answer(self.subject, headline, trust, self._trust_text(), commands, details, claim="that it will train")

    def _trust_text(self) -> str:
        advice, recommendation = self.advice, self.recommendation
        text = _SAFETY.get(recommendation.safety, "It was the best of the runs that were made.")
        if recommendation.is_guess:
            text = (
                f"Do not spend a large budget on it. It is a guess, because {'; '.join(recommendation.guess_reasons)}."
            )
        elif recommendation.too_close:
            text += " It is not shown to be better than the alternatives."
        if not advice.settling_s:
            return text
        budget = advice.budget.spell(advice.settling_s)
        if not advice.is_worth_settling:
            planned = advice.budget.spell(advice.planned_s)
            return f"{text} More small runs are not worth it: the planned run itself takes only about {planned}."
        effect = "would settle it" if recommendation.is_guess else "would leave fewer doubts"
        return f"{text} The same command with --budget {budget} {effect}."

    def _command_with_more_budget(self) -> str:
        budget = self.advice.budget.spell(self.advice.settling_s or 0)
        words = list(self.arguments)
        for index, word in enumerate(self.arguments):
            if word == "--budget":
                words[index + 1] = budget
            elif word.startswith("--budget="):
                words[index] = f"--budget={budget}"
        return f"cd {shlex.quote(str(Path.cwd()))} && {shlex.join(['normlab', 'advise', *words])}"

    def _why(self) -> str:
        if not self.recommendation.candidates:
            return (
                "It did best at the largest size that was tried."
                if any(each.has_learned for each in self.advice.rungs)
                else ""
            )
        best, *rivals = self.recommendation.candidates
        limit = interval(best.edge.value, best.edge.low, best.edge.high)
        rank = "No other choice is forecast to end clearly lower. " if rivals else ""
        return (
            f"{rank}The learning rate is that with the least expected loss at the planned size, counting the risk of a "
            f"failure. Its limit, the largest usable learning rate, is forecast at {limit}. "
            f"The low end of that interval is {best.margin:.1f} times the learning rate."
        )

    def _alternatives(self) -> str:
        close = self.recommendation.too_close
        if not close:
            return ""
        others = f"; and {len(close) - NAMED_RIVALS} more" if len(close) > NAMED_RIVALS else ""
        named = "; ".join(map(_named, close[:NAMED_RIVALS]))
        text = f"Its loss is too close to call against that of {named}{others}."
        safest = max(close, key=lambda candidate: candidate.margin)
        if safest.margin >= MORE_HEADROOM * self.recommendation.candidates[0].margin:
            text += (
                f" If a failure would cost you most, take {_named(safest)} at a learning rate of {safest.lr:g}: the "
                f"low end of its limit is {safest.margin:.1f} times that."
            )
        return text

    @property
    def cost(self) -> str:
        advice = self.advice
        spent = advice.budget.spell(advice.spent_s)
        return f"{counted(advice.runs, 'run')} took {spent} of a budget of {advice.budget}, on {advice.hardware}."

    def candidates_table(self) -> Table | None:
        def row(candidate: Candidate) -> list[str]:
            edge, loss = candidate.edge, candidate.loss
            behind = f"{loss.value - 1:+.1%} ({loss.low - 1:+.1%} to {loss.high - 1:+.1%})"
            if candidate is self.recommendation.candidates[0]:
                behind = "advised"
            rates = [f"{candidate.lr:g}", interval(edge.value, edge.low, edge.high)]
            return [_named(candidate), *rates, f"{candidate.margin:.1f}×", behind, str(len(candidate.rungs))]

        header = [
            "configuration",
            "learning rate",
            "limit",
            "headroom",
            "forecast loss over the advised one's",
            "sizes measured",
        ]
        return Table(header, list(map(row, self.recommendation.candidates))) if self.recommendation.candidates else None

    def rungs_table(self) -> Table:
        def row(rung: Rung, variant: Settings) -> list[str]:
            edge = number(rung.edge, ".2g")
            return [
                shape_name(rung.config.model),
                f"{rung.tokens:,}",
                label_of({"model.placement": full_name(rung.config.model)} | variant),
                str(rung.warmup),
                str(rung.seeds),
                f"{rung.best_lr:g}" if rung.has_learned else "none learned",
                f"≥ {edge}" if rung.edge and not rung.failing_lr else edge,
                f"{rung.best_loss:.3f}",
                number(rung.bigram_loss, ".3f"),
            ]

        header = [
            "model",
            "tokens",
            "placement",
            "warmup",
            "seeds",
            "best learning rate",
            "largest usable learning rate",
            "best loss",
            "bigram loss",
        ]
        ordered = sorted(
            self.advice.rungs, key=lambda rung: (-rung.tokens, -rung.shape[1], -rung.shape[0], rung.best_loss)
        )
        return Table(header, list(map(row, ordered, variants_of(ordered))))

    def as_text(self) -> str:
        table = self.candidates_table()
        answer = self.answer
        sentences = [self.subject, answer.trust_text, *answer.details.values()]
        sentences += [f"{name} was dropped: {reason}." for name, reason in self.advice.dropped.items()]
        if self.advice.doubts:
            sentences.append(f"Doubts: {'; '.join(self.advice.doubts)}.")
        blocks = [table.as_text(), ""] if table else []
        return "\n".join([*blocks, self.recommendation.headline, *map(wrapped, [*sentences, self.cost])])

    def as_html(self, launch: str) -> str:
        """`launch` is the text of launch.yaml, so that the page can be handed on by itself."""
        figure = None
        if self.recommendation.forecasts:
            drawn = edge_figure(self.recommendation.forecasts, self.advice.config, marks_its_rate=True)
            figure = base64.b64encode(as_svg(drawn)).decode()
        return render("advice.html", page=self, advice=self.advice, top=self.answer, figure=figure, launch=launch)


def _named(candidate: Candidate) -> str:
    choice = candidate.choice
    name = label_of(choice.settings | {"model.placement": full_name(candidate.rungs[0].config.model)}, [WARMUP])
    return f"{name} with {choice.warmup} warmup steps" if choice.warmup else f"{name} without warmup"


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
        "The speed is assumed; the sizes grow as far as the timed runs allow.",
        f"A configuration has 0 or {design.warmup} warmup steps, and is one of: {names}.",
        "A model is named for its blocks and its width. Its heads are queries/keys×size.",
    ]
    are_proxies = bool(design.sizes[0].settings.get("model.proxy_width"))
    if are_proxies:
        sentences.append(
            f"Each is a proxy: it is scaled to behave as the planned run does at width {design.target.model.d_model:,}."
        )
    if stages:
        reach = block_params(design.target.model) / stages[-1].size.params
        sentences.append(f"The planned run has {reach:,.1f} times the parameters of the largest.")
    if len(stages) < (least := 2 if are_proxies else 3):
        sentences.append(f"A forecast needs {least} model sizes, so the advice would be a guess.")
    if budget.seconds < settling_s < planned_cost(design, hardware):
        sentences.append(f"About {budget.spell(settling_s)} would leave the fewest doubts.")
    table = [Table(list(rows[0]), [list(row.values()) for row in rows]).as_text(), ""] if rows else []
    return "\n".join([*table, *map(wrapped, sentences)])
