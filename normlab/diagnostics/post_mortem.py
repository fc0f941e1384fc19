"""Why a run failed: the steps, the block and the signal that moved first, and what to try."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass

import numpy as np

from normlab.common.storage import Json
from normlab.configs.schema import RunConfig
from normlab.diagnostics.first_rule import find_troubles
from normlab.runs.history import History

FP16_MAX = 65_504
STEPS_AFTER = 10  # a signal this long after the loss moved is still part of the story


@dataclass(frozen=True)
class Signal:
    name: str
    measure: str
    story: str
    # Takes a step's values by block, and their usual level before it. Above 1 is a move, and larger is a larger one.
    strength: Callable[[np.ndarray, np.ndarray], np.ndarray]


# Of signals that move at the same step, the earlier row is nearer the cause.
SIGNALS = (
    Signal("overflow", "residual_max", "the residual stream stopped being finite", lambda now, _: 2.0 * np.isnan(now)),
    Signal("residual_growth", "residual_rms", "the residual stream grew tenfold", lambda now, usual: now / usual / 10),
    Signal(
        "attention_logits",
        "attention_logit_max",
        "attention logits shot up",
        lambda now, usual: np.maximum(now / 1e4, np.minimum(now / usual / 10, now / 100)),
    ),
    Signal("large_update", "update_ratio", "one update moved the weights by over a third", lambda now, _: now * 3),
    Signal(
        "token_collapse",
        "token_similarity",
        "all positions collapsed onto one vector",
        lambda now, _: 0.005 / np.maximum(1 - now, 1e-12),
    ),
    Signal("gradient_growth", "grad_norm", "the gradient grew tenfold", lambda now, usual: now / usual / 10),
    Signal(
        "attention_collapse",
        "attention_entropy",
        "attention narrowed to single tokens",
        lambda now, usual: usual / 10 / np.maximum(now, 1e-12),
    ),
    Signal(
        "vanishing_gradient",
        "grad_norm",
        "almost no gradient arrived",
        lambda now, _: np.maximum(1e-4 * now.max(), 1e-7) / np.maximum(now, 1e-300),
    ),
    # From the last block down, the way that the backward pass goes.
    Signal(
        "gradient_overflow",
        "grad_norm",
        "the gradient stopped being finite",
        lambda now, _: np.isnan(now) * (2.0 + np.arange(len(now))),
    ),
)


@dataclass(frozen=True)
class Move:
    step: int
    layer: int | None
    signal: str
    story: str
    value: float

    def __str__(self) -> str:
        place = "" if self.layer is None else f", block {self.layer}"
        return f"step {self.step}{place}: {self.story}" + (f" ({self.value:.4g})" if np.isfinite(self.value) else "")


def examine(history: History, verdict: str, config: RunConfig, precision: str, checkpoints: list[int]) -> Json:
    troubles = find_troubles(history)
    # What ended a diverged run is its last trouble. A stall is decided at the start.
    onset = None if verdict == "stalled" or not troubles else troubles[-1 if verdict == "diverged" else 0]
    moves = sorted(_moves(history, onset), key=lambda move: move.step)
    if onset:
        story = "the loss jumped" if history.skipped.get(onset) != "non_finite" else "the step was not finite"
        moves = sorted([*moves, Move(onset, None, "loss", story, history.losses[onset - 1])], key=lambda m: m.step)
    first = moves[0] if moves else Move(len(history), None, "none", "no monitored signal had moved", np.nan)
    healthy = [step for step in checkpoints if step < min(first.step, onset or first.step)] if moves else []
    return {
        **asdict(first),
        "steps": [first.step, max(move.step for move in moves) if moves else first.step],
        "timeline": [str(move) for move in moves or [first]],
        "advice": _advice({move.signal for move in moves}, first, config, precision),
        "healthy_checkpoint": healthy[-1] if healthy else None,
    }


def _moves(history: History, onset: int | None) -> Iterator[Move]:
    """Each signal's first move. Before a trouble, only a move that lasted into it counts."""
    steps = np.array(history.monitored_steps)
    count = len(steps) if onset is None else int(np.searchsorted(steps, onset + STEPS_AFTER, "right"))
    at_onset = 0 if onset is None else min(int(np.searchsorted(steps, onset)), count - 1)
    # An overflow that only fp16's loss scale caused is routine.
    looks = [index for index in range(count) if history.skipped.get(steps[index]) != "loss_scale"]
    for signal in SIGNALS:
        values, found = history.layers(signal.measure), None
        for index in looks if len(values) else ():
            # The usual level: at the start for a stall, else a few looks before the trouble.
            usual = values[looks[0] if onset is None else max(min(index, at_onset) - 3, looks[0])]
            with np.errstate(all="ignore"):
                strength = np.nan_to_num(signal.strength(values[index], np.where(usual > 0, usual, np.nan)))
            if strength.max() <= 1:
                found = found if index > at_onset else None
            elif found is None:
                # Growth spreads up the stream, so the lowest block that shows it is its source.
                layer = int(np.argmax(strength > 1 if signal.measure.startswith("residual") else strength))
                found = Move(int(steps[index]), layer, signal.name, signal.story, float(values[index, layer]))
        if found:
            yield found


def _advice(signals: set[str], first: Move, config: RunConfig, precision: str) -> list[str]:
    model, warmup, lr = config.model, config.schedule.warmup_steps, config.optim.lr
    if first.signal == "none":
        look = "" if config.monitor.every else ", and turn the monitor on"
        return [f"try optim.lr={lr * 3:.3g} and optim.lr={lr / 3:.3g}, or more steps{look}"]
    advice = []
    if precision == "fp16" and signals & {"overflow", "gradient_overflow"}:
        advice.append(f"train.precision=bf16, since fp16 ends at {FP16_MAX:,}")
    if not model.layout.residual:
        advice.append("a placement with a residual connection, such as pre")
    if first.step <= warmup + 50:
        advice.append(f"schedule.warmup_steps={max(2 * warmup, min(config.train.steps // 3, 2000), 1)}")
    advice.append(f"optim.lr={lr / 3:.3g}")
    if signals & {"attention_logits", "attention_collapse"} and model.qk_norm == "none":
        advice.append("model.qk_norm=head")
    if "token_collapse" in signals and "sum" in model.layout.mlp:
        advice.append("model.placement=pre" + (", or model.init=gpt2" if model.init_scheme == "xavier" else ""))
    elif signals & {"residual_growth", "overflow"} and "output" not in model.layout.mlp:
        advice.append("model.placement=peri, whose output norms bound each branch")
    if not config.optim.clip:
        advice.append("optim.clip=1")
    return advice


def describe(post_mortem: Json) -> list[str]:
    first, *later = post_mortem["timeline"]
    lines = [f"First, at {first}.", *(f"Then at {move}." for move in later[:3])]
    lines.append(f"Try: {'; '.join(post_mortem['advice'])}.")
    if post_mortem["healthy_checkpoint"]:
        lines.append(f"The last healthy checkpoint is checkpoints/step-{post_mortem['healthy_checkpoint']}.")
    return lines
