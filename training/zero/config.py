"""The config that DeepSpeed gets."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from normlab.common.errors import InputError
from normlab.common.storage import Json
from normlab.configs.deepspeed_section import passed_on
from normlab.configs.loading import merge
from normlab.configs.schema import RunConfig
from normlab.training.hardware import Setup

log = logging.getLogger(__name__)

BUCKET_ELEMENTS = 50_000_000


def build_deepspeed_config(config: RunConfig, setup: Setup, micro_batch_size: int, params: int) -> Json:
    """DeepSpeed sees an fp32 model: its 16-bit sections accumulate in 16 bits, so normlab autocasts instead."""
    zero: Json = {"stage": setup.zero_stage, "overlap_comm": setup.device.type == "cuda"}
    if setup.zero_stage:
        zero["reduce_bucket_size"] = min(params, BUCKET_ELEMENTS)  # the default is a 2 GB buffer
    if setup.zero_stage in (1, 2) and not config.offloads("optimizer"):
        zero["compute_grad_norm"] = False  # normlab has it already
    generated = {
        "train_batch_size": config.train.batch_size,
        "train_micro_batch_size_per_gpu": micro_batch_size,
        "gradient_clipping": 0.0,  # DeepSpeed's default is 1; normlab clips
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        "timers": {"throughput": {"enabled": False}},  # it syncs the device on every micro-batch
    }
    given = passed_on(config.deepspeed)
    merged = merge(generated, given)
    if given:
        _check(merged, given)
    return merged


@contextmanager
def explaining_refusals(config: RunConfig) -> Iterator[None]:
    """DeepSpeed rejects a config by assertions and errors of many kinds, some only as it builds its engine."""
    from deepspeed.runtime.config import DeepSpeedConfigError

    try:
        yield
    except (AssertionError, DeepSpeedConfigError, NotImplementedError, TypeError, ValueError) as error:
        if not config.deepspeed:
            raise
        raise InputError(f"DeepSpeed refuses its config: {_problems(error)}. Mend the DeepSpeed config.") from None


def _problems(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
    return " ".join(str(error).split()).rstrip(".")


def _check(merged: Json, given: Json) -> None:
    from deepspeed.runtime.config import DeepSpeedConfig

    watched = _Watched(merged)
    DeepSpeedConfig(watched)
    for key in given.keys() - watched.asked:
        log.warning(f"DeepSpeed does not know the key {key}, and ignores it.")


class _Watched(dict):
    """Notes the keys that DeepSpeed looks for, since it passes over unknown ones in silence."""

    def __init__(self, content: Json) -> None:
        super().__init__(content)
        self.asked: set[Any] = set()

    def __contains__(self, key: Any) -> bool:
        self.asked.add(key)
        return super().__contains__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def keys(self) -> Any:
        return self
