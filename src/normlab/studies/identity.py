"""Which settings can change a run's result. A sweep knows a run by those, and a report tells runs apart by them."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from normlab.configs.deepspeed_keys import OWNED_DEEPSPEED_KEYS
from normlab.configs.loading import flatten
from normlab.configs.model_schema import ModelConfig
from normlab.configs.placements import PLACEMENTS, Placement
from normlab.configs.schema import RunConfig, SourceName
from normlab.util.files import Settings

# A key that is in none of these lists counts as changing the result, so a new one is safe by default.
_RECORDING = (
    "out_dir",
    "plugins",  # where the code lies; the digests say what it is
    "data.validation",
    "data.repeat",
    "monitor.",
    "checkpoint.",
    "train.eval_every",
    "train.tasks",
    "train.max_minutes",
    "train.prune",
    "train.timeout_minutes",
)
_ZERO_LAYOUT = (
    "stage",  # and the stage3_ keys
    "allgather_",
    "contiguous_gradients",
    "cpu_offload",
    "offload_",
    "overlap_comm",
    "reduce_bucket_size",
    "reduce_scatter",
    "round_robin_gradients",
    "sub_group_size",
)
_LAYOUT = (  # these change only the rounding
    "train.threads",
    "train.micro_batch_size",
    "train.zero_stage",
    "train.compile",
    "train.flash_attn",
    "train.activation_checkpointing",
    "deepspeed.steps_per_print",
    "deepspeed.wall_clock_breakdown",
    *(f"deepspeed.zero_optimization.{key}" for key in _ZERO_LAYOUT),
)
_RESTATED = tuple(f"deepspeed.{key}" for key in OWNED_DEEPSPEED_KEYS)  # they must agree with normlab's own keys
_DRAWS_DROPOUT_MASKS = (
    "train.micro_batch_size",
    "train.compile",
    "train.flash_attn",
    "deepspeed.train_micro_batch_size_per_gpu",
    "deepspeed.gradient_accumulation_steps",
)
_PATHS = ("data.source", "data.tokenizer", "train.start_from", "train.weights_from")
_NAMES_THAT_ARE_NO_PATHS = ("builtin", "bpe", "char", "byte")


def is_execution_key(key: str) -> bool:
    """Whether it says only how a run is carried out and recorded."""
    return key.startswith((*_RECORDING, *_LAYOUT, *_RESTATED))


def resolved_settings(config: RunConfig) -> Settings:
    """Every setting by its dotted key, with each path in one spelling."""
    settings = flatten(config.model_dump(mode="json", exclude={"out_dir"}))
    settings["data.source"] = [_entry(each) for each in config.data.entries]
    settings["train.precision"] = config.requested_precision or "auto"
    return settings | {key: _resolved(settings[key]) for key in _PATHS}


def _entry(source: SourceName) -> str | Settings:
    return source if isinstance(source, str) else {"path": _resolved(source.path), **source.own_settings}


def result_settings(config: RunConfig) -> Settings:
    """Those that can change the result. Defaults are left out, so a key that a later release adds changes nothing."""
    model = config.model
    has_dropout = model.dropout > 0 or model.attention_drop_rate > 0
    defaults = resolved_settings(RunConfig())
    settings = {}
    for key, value in resolved_settings(config).items():
        counts = not is_execution_key(key) or (has_dropout and key in _DRAWS_DROPOUT_MASKS)
        if counts and value != defaults.get(key) and not key.startswith("model.custom_placements."):
            settings[key] = value
    if not is_built_in(model):
        settings["model.custom_placements"] = placement_definition(model)
    return settings


def idle_digest_keys(configs: list[RunConfig]) -> list[str]:
    """The plug-ins' digests that say no more than the names do, since each name stands for one code in these runs."""
    versions = {
        "model.norm_sha256": {(config.model.norm, config.model.norm_sha256) for config in configs},
        "optim.plugin_sha256": {(config.optim.name, config.optim.plugin_sha256) for config in configs},
    }
    return [key for key, pairs in versions.items() if len(pairs) == len({name for name, _ in pairs})]


def placement_definition(model: ModelConfig) -> Settings:
    """What the placement's name stands for: the fields of its row, and of its early blocks' row, that are set."""
    definition = _set_fields(model.layout)
    if early := model.layout.early_blocks:
        definition["early_blocks"] = _set_fields(model.layouts[early])
    return definition


def is_built_in(model: ModelConfig) -> bool:
    names = filter(None, (model.placement, model.layout.early_blocks))
    return all(model.layouts[name] == PLACEMENTS.get(name) for name in names)


def _set_fields(row: Placement) -> Settings:
    defaults = flatten(asdict(Placement()))
    fields = {key: value for key, value in flatten(asdict(row)).items() if value != defaults[key]}
    return {key: sorted(value) if isinstance(value, tuple) else value for key, value in fields.items()}


def _resolved(value: Any) -> Any:
    if isinstance(value, list):
        return [_resolved(item) for item in value]
    if not isinstance(value, str) or value in _NAMES_THAT_ARE_NO_PATHS or "://" in value:
        return value
    try:
        return str(Path(value).expanduser().resolve())
    except (OSError, RuntimeError, ValueError):  # whoever opens it says what is wrong
        return value
