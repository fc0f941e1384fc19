"""What TensorBoard's HParams and Custom Scalars pages show of a run."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.custom_scalar import layout_pb2, metadata
from tensorboard.plugins.hparams import api_pb2, plugin_data_pb2
from tensorboard.plugins.hparams import metadata as hparams_metadata
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.util.tensor_util import make_tensor_proto

from normlab.common.errors import InputError
from normlab.common.storage import read_json
from normlab.configs.loading import flatten
from normlab.configs.schema import RunConfig
from normlab.runs.sweep_files import SWEEP_FILE, SWEEP_VERSION

FINAL_LOSSES = {"val/loss": "validation loss", "train/loss": "training loss"}
# TensorBoard shows the first five of a run that is in no sweep, and offers the rest.
MAIN_SETTINGS = ("model.placement", "optim.lr", "schedule.warmup_steps", "model.n_layer", "train.seed")


def hparams(config: RunConfig, run_path: Path) -> list[Summary]:
    """The run's settings, and which columns to show. Without the latter, every scalar would become a column."""
    settings = flatten(config.model_dump(mode="json", exclude={"out_dir"}))
    plain = {key: value if isinstance(value, int | float) else str(value) for key, value in settings.items()}
    swept = _swept_keys(run_path)
    shown = swept or dict.fromkeys([*MAIN_SETTINGS, *plain])
    experiment = api_pb2.Experiment(
        hparam_infos=[api_pb2.HParamInfo(name=key, type=_column_type(plain.get(key))) for key in shown],
        metric_infos=[
            api_pb2.MetricInfo(name=api_pb2.MetricName(tag=tag), display_name=name)
            for tag, name in FINAL_LOSSES.items()
        ],
    )
    content = hparams_metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(experiment=experiment))
    columns = Summary.Value(tag=hparams_metadata.EXPERIMENT_TAG, metadata=content, tensor=hparams_metadata.NULL_TENSOR)
    return [Summary(value=[columns]), hparams_pb(plain, trial_id=run_path.name if swept else config.out_dir)]


def _swept_keys(run_path: Path) -> list[str]:
    """The settings in which the runs of its sweep differ. Empty for a run that is in none."""
    if run_path.parent.name == "runs":
        with suppress(InputError, OSError):
            return read_json(run_path.parent.parent / SWEEP_FILE, SWEEP_VERSION).get("varied", [])
    return []


def _column_type(value: object) -> int:
    if isinstance(value, bool):
        return api_pb2.DATA_TYPE_BOOL
    return api_pb2.DATA_TYPE_FLOAT64 if isinstance(value, int | float) else api_pb2.DATA_TYPE_STRING


def custom_scalars(measures: Iterable[str]) -> Summary:
    """Only the loss starts open: a measure's chart has a line for every block of every run."""
    categories = [_category("Loss", r"^(train|val)/loss$", is_closed=False)]
    categories += [_category(name, rf"^{re.escape(name)}/layer_\d+$", is_closed=True) for name in measures]
    layout = make_tensor_proto(layout_pb2.Layout(category=categories).SerializeToString())
    value = Summary.Value(tag=metadata.CONFIG_SUMMARY_TAG, metadata=metadata.create_summary_metadata(), tensor=layout)
    return Summary(value=[value])


def _category(title: str, tags: str, is_closed: bool) -> layout_pb2.Category:
    chart = layout_pb2.Chart(title=title, multiline=layout_pb2.MultilineChartContent(tag=[tags]))
    return layout_pb2.Category(title=title, chart=[chart], closed=is_closed)
