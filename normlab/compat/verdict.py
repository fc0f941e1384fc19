"""`normlab.training.verdict` of the release, on today's rule."""

import math
from dataclasses import replace
from typing import NamedTuple

from normlab.diagnostics import troubles, verdict
from normlab.runs.history import History

RULE_VERSION = verdict.RULE_VERSION
MIN_STALL_STEPS = verdict.MIN_STALL_STEPS
# The released rule's numbers, which today's rule does not read.
LEARNED = 0.02
BLOWN_UP = 1.1
LEVEL_STEPS = 20
SPIKE_WINDOW = 32
SPIKE_SIGMAS = 7.0
SPIKE_RISE = 0.2


class Verdict(NamedTuple):
    name: str | None
    reason: str


def judge(history: History, val_loss: float | None, warmup_steps: int) -> Verdict:
    """`val_loss` is None where it is not finite."""
    curve = replace(history.curve(), val_loss=math.nan if val_loss is None else val_loss, warmup_steps=warmup_steps)
    found = verdict.judge_curve(curve)
    return Verdict(found.name, found.reason)


def find_spikes(history: History) -> list[int]:
    return verdict.judge_curve(history.curve()).spikes


def find_troubles(history: History) -> list[int]:
    return troubles.find_troubles(history.curve())
