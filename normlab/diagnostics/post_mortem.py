"""Why a run failed: the steps, the block and the signal that moved first, and what to try."""

import bisect
from dataclasses import asdict

import numpy as np

from normlab.common.storage import Json
from normlab.configs.schema import RunConfig
from normlab.diagnostics import advice
from normlab.diagnostics.advice import FP16_MAX as FP16_MAX
from normlab.diagnostics.signals import SIGNALS as SIGNALS
from normlab.diagnostics.signals import STEPS_AFTER, Move, moves_of_a_rise, moves_of_a_stall
from normlab.diagnostics.signals import Signal as Signal
from normlab.diagnostics.verdict import judge_curve
from normlab.runs.folder import RunFolder
from normlab.runs.history import History

SHOWN_MOVES = 4
LEVEL_STEPS = 21  # before a rise, whose median loss it is compared with


def examine(
    history: History,
    verdict: str,
    config: RunConfig | None,
    precision: str,
    checkpoints: list[int],
    onset: int | None = None,
    folder: RunFolder | None = None,
) -> Json:
    """`onset` is where the fatal rise or the first spike began. A command needs the `config` and the `folder`."""
    if verdict == "stalled":
        onset = None
        moves = moves_of_a_stall(history)
    else:
        last_step = int(history.steps[-1])
        onset = onset or judge_curve(history.curve()).onset or last_step
        until = last_step if verdict == "diverged" else onset + STEPS_AFTER
        moves = [*moves_of_a_rise(history, onset, until), _loss_move(history, onset, verdict)]
    moves.sort(key=lambda move: move.step)
    first = moves[0] if moves else Move(int(history.steps[-1]), None, "none", "no monitored signal had moved", np.nan)

    healthy = None if onset is None else _last_healthy(checkpoints, first.step, onset)
    signals = {move.signal for move in moves}
    suggestions = advice.suggest(history, signals, onset, config, precision)
    findings = {
        **asdict(first),
        "steps": [first.step, moves[-1].step if moves else first.step],
        "onset": onset,
        "timeline": [str(move) for move in moves or [first]],
        "monitoring": _monitoring(history, [first.step, onset or first.step] if moves else []),
        "advice": [suggestion.as_text(config is not None) for suggestion in suggestions],
        "healthy_checkpoint": healthy,
    }
    if config and folder:
        findings["suggestions"] = [asdict(suggestion) for suggestion in suggestions]
        changes = {each.key: each.value for each in suggestions if each.is_in_command}
        findings |= advice.retry(folder, config, changes, healthy, is_stall=onset is None)
    return findings


def _last_healthy(checkpoints: list[int], first_move: int, onset: int) -> int | None:
    """From before any signal fired if there is one, or else from before the loss rose."""
    before_the_rise = [step for step in checkpoints if step < onset]
    before_any_signal = [step for step in before_the_rise if step < first_move]
    return max(before_any_signal or before_the_rise, default=None)


def _loss_move(history: History, onset: int, verdict: str) -> Move:
    losses = history.losses
    index = min(int(np.searchsorted(history.steps, onset)), len(losses) - 1)
    if history.skipped.get(onset) == "non_finite" or not np.isfinite(losses[index]):
        return Move(onset, None, "loss", "the step was not finite", np.nan)
    story = "the loss jumped" if verdict == "spiky" else "the loss began to rise"
    if history.skipped.get(onset) == "spike":
        story = "the step was skipped as a spike"
    before = losses[max(index - LEVEL_STEPS, 0) : index]
    before = before[np.isfinite(before)]
    comparison = f"a median of {np.median(before):.4g} just before" if len(before) else ""
    return Move(onset, None, "loss", story, float(losses[index]), "training loss", comparison)


def _monitoring(history: History, key_steps: list[int]) -> str:
    """Which steps the monitor saw, and the gaps that lead up to `key_steps`."""
    monitored = history.monitored_steps
    if not monitored:
        return "No step was monitored, so only the loss is known."
    if len(monitored) == len(history):
        return "Every step was monitored."
    gaps = {}
    for step in sorted(key_steps):
        position = bisect.bisect_left(monitored, step)
        start = monitored[position - 1] + 1 if position else int(history.steps[0])
        stop = monitored[position] - 1 if position < len(monitored) else int(history.steps[-1])
        if start <= stop:
            gaps[start] = f"{start:,} to {stop:,}" if start < stop else f"{start:,}"
    share = f"{len(monitored):,} of {len(history):,} steps were monitored"
    if gaps:
        return f"{share}. Steps {' and '.join(gaps.values())} were not monitored: a signal may have moved first there."
    widest = int(np.diff(monitored, prepend=history.steps[0] - 1, append=history.steps[-1] + 1).max()) - 1
    return f"{share}. The others, up to {widest:,} in a row, were not monitored."


def describe(post_mortem: Json) -> list[str]:
    """Lines of plain text. Where there is a command, it is the last."""
    return [*describe_events(post_mortem), f"Try: {'; '.join(post_mortem['advice'])}.", *describe_retry(post_mortem)]


def describe_events(post_mortem: Json) -> list[str]:
    first, *later = post_mortem["timeline"][:SHOWN_MOVES]
    lines = [f"First, at {first}.", *(f"Then at {move}." for move in later)]
    if post_mortem.get("signal") == "none":
        lines = ["No monitored signal sets this run apart from healthy ones."]
    if post_mortem.get("monitoring"):
        lines.append(post_mortem["monitoring"])
    return lines


def describe_retry(post_mortem: Json) -> list[str]:
    healthy = post_mortem["healthy_checkpoint"]
    if not post_mortem.get("command"):
        return [f"The last healthy checkpoint is checkpoints/step-{healthy}."] if healthy else []
    if post_mortem["command_checkpoint"]:
        lead = f"To go on from step {post_mortem['command_checkpoint']:,}, before the rise began:"
    elif post_mortem["onset"] and not healthy:
        lead = "There is no checkpoint from before the rise. To start again:"
    else:
        lead = "To start again:"
    return [lead, post_mortem["command"]]
