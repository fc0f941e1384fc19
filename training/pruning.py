"""When a run is past hope. A flat loss is not enough: slow starters leave the unigram loss after most of their run."""

from dataclasses import replace

import numpy as np

from normlab.configs.schema import RunConfig
from normlab.diagnostics.verdict import MIN_STALL_STEPS, judge_curve
from normlab.runs.history import History

RECENT_STEPS = 50
BLOWN_UP = 1.1  # times the first loss
CUT_OFF = 1e-6  # the first block's gradient over the last block's
AT_UNIGRAM_LOSS = 0.995  # of it


def is_hopeless(history: History, config: RunConfig) -> bool:
    """Only a run that has failed by the verdict's rule is pruned, and only if it shows that it cannot recover."""
    earliest = max(MIN_STALL_STEPS, config.schedule.warmup_steps + RECENT_STEPS, config.train.steps // 3)
    if len(history) < earliest or len(history) % RECENT_STEPS:
        return False
    recent = history.curve(len(history) - RECENT_STEPS).adjusted_losses()
    has_blown_up = np.all(recent > BLOWN_UP * history.first_loss)
    gradients = history.layers("grad_norm", last=2)
    is_cut_off = len(gradients) == 2 and np.all(gradients[:, 0] < CUT_OFF * gradients[:, -1])
    if not (has_blown_up or (is_cut_off and np.median(recent) > AT_UNIGRAM_LOSS * history.unigram_loss)):
        return False
    so_far = replace(history.curve(), warmup_steps=config.schedule.warmup_steps)
    return judge_curve(so_far).name in ("stalled", "diverged")
