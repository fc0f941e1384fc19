"""When a run is past hope. A flat loss is not enough: slow starters leave the unigram loss after most of their run."""

import numpy as np

from normlab.configs.schema import RunConfig
from normlab.diagnostics.first_rule import BLOWN_UP, LEARNED, MIN_STALL_STEPS
from normlab.runs.history import History

RECENT_STEPS = 50
CUT_OFF = 1e-6  # the first block's gradient over the last block's


def is_hopeless(history: History, config: RunConfig) -> bool:
    earliest = max(MIN_STALL_STEPS, config.schedule.warmup_steps + RECENT_STEPS, config.train.steps // 3)
    if len(history) < earliest or len(history) % RECENT_STEPS:
        return False
    losses = history.losses
    if np.all(losses[-RECENT_STEPS:] > BLOWN_UP * losses[0]):
        return True
    gradients = history.layers("grad_norm")[-2:]
    is_cut_off = len(gradients) == 2 and np.all(gradients[:, 0] < CUT_OFF * gradients[:, -1])
    return bool(is_cut_off and np.median(history.relative_losses[-RECENT_STEPS:]) > 1 - LEARNED / 4)
