"""The learning rate as a function of the step."""

import math

from normlab.configs.schema import RunConfig


def learning_rate(config: RunConfig, step: int) -> float:
    """The rate applied at `step`, from 1. Without warmup step 1 gets the full rate, and no step gets zero."""
    schedule = config.schedule
    peak = config.optim.lr
    steps = config.train.steps
    warmup = schedule.warmup_steps
    floor = schedule.min_lr
    if step <= warmup:
        return peak * step / warmup
    done = step - 1 - warmup  # steps taken since the warmup
    span = steps - warmup  # and in all
    match schedule.name:
        case "constant":
            return peak
        case "inverse_sqrt":
            timescale = schedule.timescale or warmup or 1
            return max(peak * math.sqrt(timescale / max(step, timescale)), floor)
        case "step":
            return max(peak * schedule.drop_factor ** (done // (schedule.drop_every or math.ceil(span / 3))), floor)
        case "cosine":
            share = (1 + math.cos(math.pi * done / span)) / 2
        case "linear":
            share = 1 - done / span
        case "wsd":
            share = min((span - done) / min(schedule.decay_fraction * steps, span), 1.0)
    return peak if share == 1 else floor + (peak - floor) * share
