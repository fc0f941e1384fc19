"""Smaller models of a target's kind: the rungs of a ladder that leads up to it."""

import functools
import math
from dataclasses import dataclass

from normlab.common.storage import Json
from normlab.configs.schema import ModelConfig, RunConfig
from normlab.training.costs import block_params

LEAST_WIDTH = 8
LEAST_STEPS = 400  # a shorter run hardly gets past the bigram table
LEAST_BATCH_TOKENS = 16_384  # a smaller batch is no quicker, so a rung's is not cut below it
MOST_HALVINGS = 24


@dataclass(frozen=True)
class Size:
    """A rung, by the settings in which it differs from its target."""

    name: str
    params: int
    tokens: int
    settings: Json


def shape_settings(model: ModelConfig, n_layer: int, d_model: int) -> Json:
    """Heads keep their size as nearly as they can, and the MLP its proportion."""
    counts = [count for count in range(1, d_model // 2 + 1) if d_model % (2 * count) == 0] or [1]
    n_head = min(counts, key=lambda count: abs(math.log(d_model / count / model.head_dim)))
    shape: Json = {
        "n_layer": n_layer,
        "d_model": d_model,
        "n_head": model.n_head if d_model == model.d_model else n_head,
    }
    if model.n_kv_head:
        shape["n_kv_head"] = shape["n_head"] // math.gcd(shape["n_head"], model.n_head // model.n_kv_head)
    if model.d_ff:
        shape["d_ff"] = max(round(model.d_ff * d_model / model.d_model), 1)
    return shape


def params_at(model: ModelConfig, n_layer: int, d_model: int) -> int:
    """The non-embedding parameters that the model would have at that depth and width."""
    return _params(model.model_copy(update=shape_settings(model, n_layer, d_model)).model_dump_json())


@functools.cache
def _params(model_json: str) -> int:
    return block_params(ModelConfig.model_validate_json(model_json))


def smaller_sizes(target: RunConfig, ranks: int = 1) -> list[Size]:
    """Largest first, each with about half the parameters of the last, and the target's tokens for each parameter."""
    model = target.model
    whole = params_at(model, model.n_layer, model.d_model)
    sizes: list[Size] = []
    for halvings in range(1, MOST_HALVINGS + 1):
        n_layer, d_model = _shape(model, 0.5**halvings)
        params = params_at(model, n_layer, d_model)
        if params > 0.75 * (sizes[-1].params if sizes else whole):
            continue
        batch_size = _batch_size(target, params / whole, ranks)
        steps = round(target.tokens * params / whole / (batch_size * model.seq_len))
        steps = max(steps, min(LEAST_STEPS, target.train.steps))
        settings = {f"model.{key}": value for key, value in shape_settings(model, n_layer, d_model).items()}
        settings |= {"train.steps": steps, "train.batch_size": batch_size}
        for key in ("decay_steps", "drop_every"):
            if value := getattr(target.schedule, key):
                settings[f"schedule.{key}"] = max(round(value * steps / target.train.steps), 1)
        sizes.append(Size(f"L{n_layer}-d{d_model}", params, steps * batch_size * model.seq_len, settings))
    return sizes


def _shape(model: ModelConfig, share: float) -> tuple[int, int]:
    """Depth and width shrink alike. The width is rounded first, and the depth makes up for it."""
    wanted = model.d_model * share ** (1 / 3)
    unit = model.head_dim if wanted >= 4 * model.head_dim else LEAST_WIDTH
    d_model = min(max(round(wanted / unit) * unit, LEAST_WIDTH), model.d_model)
    n_layer = round(model.n_layer * share * (model.d_model / d_model) ** 2)
    least_depth = min(2, model.n_layer)
    if n_layer < least_depth:
        n_layer = least_depth
        wanted = model.d_model * math.sqrt(share * model.n_layer / n_layer)
        d_model = min(max(round(wanted / 4) * 4, LEAST_WIDTH), model.d_model)
    return min(n_layer, model.n_layer), d_model


def _batch_size(target: RunConfig, share: float, ranks: int) -> int:
    """Batch and steps shrink alike, so that a small rung still has many steps."""
    own = target.train.batch_size
    least = min(own, math.ceil(LEAST_BATCH_TOKENS / target.model.seq_len))
    wanted = max(own * math.sqrt(share), least)
    unit = math.lcm(ranks, 8) if wanted > max(least, 32) else ranks
    return max(round(wanted / unit), 1) * unit


def run_settings() -> Json:
    """What a rung's runs do otherwise than the target, whatever their size."""
    return {
        "train.micro_batch_size": None,
        "train.eval_every": 0,
        "train.recover": False,
        "train.skip_steps": [],
        "train.max_minutes": None,
        "monitor.sample_tokens": 0,
        "monitor.profile_steps": [],
        "checkpoint.keep": 1,
    }


def rate_settings(target: RunConfig, rate: float) -> Json:
    """The schedule keeps its shape: its floor moves with the peak."""
    return {"optim.lr": rate, "schedule.min_lr": rate * (target.schedule.min_lr / target.optim.lr)}


def without_rate_keys(deepspeed: Json) -> Json:
    """A DeepSpeed file may restate the rate and the warmup, and would then contradict new ones."""
    return {key: value for key, value in deepspeed.items() if key not in ("optimizer", "scheduler")}


def without_batch_keys(deepspeed: Json) -> Json:
    """The same for a rung, which changes the batch too."""
    restated = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    return {key: value for key, value in without_rate_keys(deepspeed).items() if key not in restated}
