"""From a config and the name of some hardware to a plan. Mistakes in the config are found before torch is imported."""

import logging

from normlab.common.errors import InputError, suggest
from normlab.configs.schema import RunConfig
from normlab.data.corpus import expected_vocab_size
from normlab.hf.pretrained import with_pretrained_shape
from normlab.perf.plan.records import Plan
from normlab.training.preflight import choose_micro_batch_size

log = logging.getLogger(__name__)


def plan_run(config: RunConfig, gpu: str | None, gpus: int | None, mfu: float) -> Plan:
    config = with_pretrained_shape(config)
    choose_micro_batch_size(config, gpus or 1)
    vocab_size = expected_vocab_size(config.data)
    if config.offloads("param") or config.offloads("optimizer"):
        log.warning("The estimate leaves offloading out, so the GPU will need less than it says.")

    from normlab.perf.plan.budget import Target, budget
    from normlab.training.costs import GPUS

    names = {name.lower(): name for name in (*GPUS, "cpu")}
    if gpu and gpu.lower() not in names:
        raise InputError(f"There is no data sheet for {gpu}. {suggest(gpu, names)}")
    return budget(config, vocab_size, Target.of(names[gpu.lower()] if gpu else None, gpus), mfu)
