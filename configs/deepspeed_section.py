"""A user's DeepSpeed config beside their run config: what they agree on, and what DeepSpeed gets to see.

normlab does the optimizing, clipping and mixed precision itself. A DeepSpeed file may still have those keys, where
they say "auto" or what the run says.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from normlab.util.console import counted
from normlab.util.files import Settings

if TYPE_CHECKING:
    from normlab.configs.schema import RunConfig

# DeepSpeed's keys for what normlab does itself, and the normlab key to use.
OWNED_DEEPSPEED_KEYS = {
    "optimizer": "optim",
    "scheduler": "schedule",
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
    "gradient_accumulation_steps": "train.batch_size and train.micro_batch_size",
    "managed_gradient_accumulation": "train.batch_size and train.micro_batch_size",
    "gradient_clipping": "optim.clip",
    "fp16": "train.precision",
    "bf16": "train.precision",
    "bfloat16": "train.precision",
    "amp": "train.precision",
    "torch_autocast": "train.precision",
    "data_types": "train.precision",
    "activation_checkpointing": "train.activation_checkpointing",
}

_DATA_PARALLEL_ONLY = "normlab is data-parallel only"
_NOT_IN_MEMORY = "the master weights must be in memory to be measured and saved. Use cpu"
_OWN_OPTIMIZER = "it replaces the optimizer, and normlab could not save its state"
# Keys that would give wrong weights or norms: the values that do no harm, and why no other is taken.
REFUSED_KEYS: dict[str, tuple[tuple, str]] = {
    "tensor_parallel.autotp_size": ((0, 1), _DATA_PARALLEL_ONLY),
    "tensor_parallel.tp.tp_size": ((0, 1), _DATA_PARALLEL_ONLY),
    "expert_parallel.enabled": ((False,), _DATA_PARALLEL_ONLY),
    "sequence_parallel_size": ((1,), _DATA_PARALLEL_ONLY),
    "hybrid_engine.enabled": ((False,), "it is for generation in RLHF"),
    "compile.deepcompile": ((False,), "it rewrites how ZeRO holds the gradients. Use train.compile"),
    "gradient_allreduce_op": (("mean", "MEAN"), "the gradient would grow with the number of ranks"),
    "managed_gradient_accumulation": ((True,), "normlab relies on DeepSpeed's accumulation"),
    "amp.enabled": ((False,), "DeepSpeed has removed Apex AMP. Use train.precision"),
    "data_types.grad_accum_dtype": (("fp32",), "gradients are accumulated in fp32"),
    "zero_optimization.offload_optimizer.device": (("none", "cpu"), _NOT_IN_MEMORY),
    "zero_optimization.offload_param.device": (("none", "cpu"), _NOT_IN_MEMORY),
    "zero_optimization.offload_optimizer.ratio": ((1,), _OWN_OPTIMIZER),
    "zero_optimization.offload_optimizer.super_offload": ((False,), _OWN_OPTIMIZER),
    "zero_optimization.zenflow": ((), _OWN_OPTIMIZER),
    "zero_optimization.reflow": ((), _OWN_OPTIMIZER),
    "zero_optimization.zero_quantized_weights": ((False,), "the model would compute with other weights than are saved"),
    "zero_optimization.zero_quantized_nontrainable_weights": ((False,), "every weight here is trained"),
    "zero_optimization.stage3_module_granularity_threshold": ((0,), "normlab gathers one block at a time"),
    "zero_optimization.zero_quantized_gradients": ((False,), "the gradient norms would be those of 4-bit gradients"),
}
# DeepSpeed's Adam decouples its weight decay unless told otherwise.
_OPTIMIZER_TYPES = {"adam": ("adam", "adamw"), "fusedadam": ("adam", "adamw")}
_SCHEDULER_TYPES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_PRECISION_NAMES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16"}


def value_at(section: Settings, dotted_key: str) -> Any:
    """None where the key is absent, or left to normlab with "auto"."""
    value: Any = section
    for part in dotted_key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return None if value == "auto" else value


def passed_on(section: Settings) -> Settings:
    """What DeepSpeed gets of it. Where a value is "auto", normlab's or DeepSpeed's default holds."""
    return _without_auto({key: value for key, value in section.items() if key not in OWNED_DEEPSPEED_KEYS})


def _without_auto(section: Settings) -> Settings:
    kept = {key: value for key, value in section.items() if value != "auto"}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}


def precision_switches(section: Settings) -> dict[str, str | None]:
    """Each key that turns a 16-bit type on, with that type."""
    autocast = str(value_at(section, "torch_autocast.dtype")).removeprefix("torch.")
    switches = {"fp16.enabled": "fp16", "bf16.enabled": "bf16", "bfloat16.enabled": "bf16"}
    switches["torch_autocast.enabled"] = _PRECISION_NAMES.get(autocast, autocast if autocast == "fp16" else "bf16")
    return {key: precision for key, precision in switches.items() if value_at(section, key) is True}


def chosen_precision(section: Settings) -> str | None:
    if switches := precision_switches(section):
        return next(iter(switches.values()))
    is_fp16_left_open = isinstance(section.get("fp16"), dict) and section["fp16"].get("enabled") == "auto"
    return "fp32" if value_at(section, "bf16.enabled") is False and not is_fp16_left_open else None


def chosen_micro_batch_size(config: "RunConfig", world_size: int) -> int | None:
    if size := value_at(config.deepspeed, "train_micro_batch_size_per_gpu"):
        return int(size)
    if accumulation := value_at(config.deepspeed, "gradient_accumulation_steps"):
        return max(config.train.batch_size // (world_size * int(accumulation)), 1)
    return None


def conflict_message(config: "RunConfig", world_size: int | None) -> str | None:
    """Every conflict at once. Without a `world_size`, those that depend on it are left for later."""
    checks = (_refused, _stage, _precision, _optimizer, _scheduler)
    conflicts = [*(line for check in checks for line in check(config)), *_batch_sizes(config, world_size)]
    if not conflicts:
        return None
    return "\n  ".join(
        ['The DeepSpeed config does not fit the run. Change these keys, or set them to "auto":', *conflicts]
    )


def unused_settings(config: "RunConfig") -> Iterator[str]:
    """What is accepted and has no effect, for a warning."""
    section = config.deepspeed
    kind = value_at(section, "scheduler.type")
    if kind and _SCHEDULER_TYPES.get(str(kind)) != config.schedule.name:
        yield f"scheduler.type={kind!s:.80} (the learning rate follows schedule.name={config.schedule.name})"
    if any(value is True for value in _section(section, "activation_checkpointing").values()):
        yield "activation_checkpointing (see train.activation_checkpointing)"
    if config.requested_precision == "fp16" and _section(section, "fp16").keys() - {"enabled"}:
        yield "fp16's loss scaling (see train.loss_scale)"


def _section(section: Settings, dotted_key: str) -> Settings:
    value = value_at(section, dotted_key)
    return value if isinstance(value, dict) else {}


def _refused(config: "RunConfig") -> Iterator[str]:
    for key, (harmless, reason) in REFUSED_KEYS.items():
        value = value_at(config.deepspeed, key)
        if value is not None and value not in harmless:
            yield f"It may not set {key}={value!s:.80}: {reason}."


def _differences(section: Settings, ours: dict[str, tuple[str, Any]]) -> Iterator[str]:
    """`ours` maps DeepSpeed's keys to the run's, with their values."""
    for key, (our_key, our_value) in ours.items():
        value = value_at(section, key)
        if value is not None and not _agrees(value, our_value):
            yield f"It may not set {key}={value!s:.80}: the run has {our_key}={our_value}."


def _agrees(theirs: Any, ours: Any) -> bool:
    if isinstance(theirs, list) and isinstance(ours, list):
        return len(theirs) == len(ours) and all(
            each == "auto" or _agrees(each, ours[i]) for i, each in enumerate(theirs)
        )
    if isinstance(theirs, float) and isinstance(ours, int | float):
        return math.isclose(theirs, ours)
    return bool(theirs == ours)


def _stage(config: "RunConfig") -> Iterator[str]:
    stage = value_at(config.deepspeed, "zero_optimization.stage")
    if not isinstance(value_at(config.deepspeed, "zero_optimization"), dict | None) or stage not in (None, 0, 1, 2, 3):
        yield "zero_optimization must be a mapping, and its stage 0, 1, 2 or 3."
    elif stage not in (None, config.requested_stage):
        yield f"It sets stage {stage}, but train.zero_stage is {config.train.zero_stage}. Remove one of them."


def _precision(config: "RunConfig") -> Iterator[str]:
    section = config.deepspeed
    precision = config.requested_precision
    ours = "bf16" if precision == "fp8" else precision  # DeepSpeed has no key for fp8, which computes the rest in bf16
    switches = precision_switches(section)
    for key, theirs in switches.items():
        if theirs != ours:
            yield f"It may not set {key}=true: the run is in {precision} (train.precision)."
    if value_at(section, f"{ours}.enabled") is False and not switches:
        yield f"It may not set {ours}.enabled=false: the run has train.precision={precision}."


def _optimizer(config: "RunConfig") -> Iterator[str]:
    optim = config.optim
    kind = value_at(config.deepspeed, "optimizer.type")
    name = str(kind).lower()
    if kind and optim.name not in _OPTIMIZER_TYPES.get(name, (name,)):
        yield f"It may not set optimizer.type={kind!s:.80}: the run has optim.name={optim.name}."
    ours = {
        "gradient_clipping": ("optim.clip", optim.clip or 0),
        "optimizer.params.lr": ("optim.lr", optim.lr),
        "optimizer.params.betas": ("optim.betas", list(optim.betas)),
        "optimizer.params.eps": ("optim.eps", optim.eps),
        "optimizer.params.weight_decay": ("optim.weight_decay", optim.decay),
    }
    if optim.name == "sgd":
        ours["optimizer.params.momentum"] = ("optim.momentum", optim.momentum)
    yield from _differences(config.deepspeed, ours)


def _scheduler(config: "RunConfig") -> Iterator[str]:
    section = config.deepspeed
    schedule = config.schedule
    kind = value_at(section, "scheduler.type")
    params = _section(section, "scheduler.params")
    # With "auto" among its parameters, a file leaves the schedule to the trainer.
    if kind and "auto" not in params.values():
        if _SCHEDULER_TYPES.get(str(kind)) != schedule.name:
            yield f"It may not set scheduler.type={kind!s:.80}: the run has schedule.name={schedule.name}."
        elif "warmup_num_steps" not in params:
            yield "It may not set scheduler without warmup_num_steps: DeepSpeed's default is a hidden warmup."
    ours = {
        "scheduler.params.warmup_num_steps": ("schedule.warmup_steps", schedule.warmup_steps),
        "scheduler.params.warmup_max_lr": ("optim.lr", config.optim.lr),
        "scheduler.params.warmup_min_lr": ("a warmup that starts at lr", 0),
        "scheduler.params.warmup_type": ("a warmup of type", "linear"),
        "scheduler.params.total_num_steps": ("train.steps", config.train.steps),
        "scheduler.params.cos_min_ratio": ("schedule.min_lr / optim.lr", schedule.min_lr / config.optim.lr),
    }
    yield from _differences(section, ours)


def _batch_sizes(config: "RunConfig", world_size: int | None) -> Iterator[str]:
    section = config.deepspeed
    train = config.train
    counts = {key: value_at(section, key) for key in ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")}
    if odd := [key for key, value in counts.items() if value is not None and not (type(value) is int and value > 0)]:
        yield from (f"{key} must be a whole number above 0." for key in odd)
        return
    ours = {"train_batch_size": ("train.batch_size", train.batch_size)}
    if train.micro_batch_size:
        ours["train_micro_batch_size_per_gpu"] = ("train.micro_batch_size", train.micro_batch_size)
    yield from _differences(section, ours)
    if world_size and (size := train.micro_batch_size or chosen_micro_batch_size(config, world_size)):
        needed = train.batch_size / (world_size * size)
        ranks = counted(world_size, "rank")
        reason = f"train.batch_size={train.batch_size} is {needed:g} micro-batches of {size} on {ranks}"
        if counts["gradient_accumulation_steps"] not in (None, needed):
            yield f"It may not set gradient_accumulation_steps={counts['gradient_accumulation_steps']}: {reason}."
        elif not needed.is_integer() and not train.micro_batch_size:
            yield f"It may not set train_micro_batch_size_per_gpu={size}: {reason}."
