"""A model and its tokenizer, from a run, one of its checkpoints, or an export."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file

from normlab.configs.errors import InputError
from normlab.configs.loading import validate
from normlab.configs.schema import ModelConfig
from normlab.configs.storage import read_json
from normlab.data.tokenizer import Tokenizer
from normlab.data.tokenizer_files import load_tokenizer
from normlab.model.decoder import Decoder
from normlab.tools.reporting.runs import REPORT_FILE, REPORT_VERSION
from normlab.training.run_folder import RunFolder
from normlab.training.stored_tensors import find_checkpoint

log = logging.getLogger(__name__)

EXPORT_VERSION = 1


def load_model(run_or_export: str | Path) -> tuple[Decoder, Tokenizer]:
    path = Path(run_or_export).expanduser()
    if (path / "config.json").is_file():
        config = validate(ModelConfig, read_json(path / "config.json", EXPORT_VERSION)["model"])
        tokenizer, tensors = load_tokenizer(path), load_file(path / "model.safetensors")
        return build_model(config, tokenizer.vocab_size, lambda name, _: tensors.pop(name)), tokenizer
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Give a run's out_dir, or an export.")
    if (path / REPORT_FILE).is_file() and not RunFolder(path).exists():
        path = path / (read_json(path / REPORT_FILE, REPORT_VERSION)["best_run"] or "")
        log.info(f"Using the best run, {path}")
    folder, checkpoint = find_checkpoint(path)
    summary, tokenizer = folder.summary(), load_tokenizer(folder.tokenizer_path)
    if summary["verdict"] in ("stalled", "diverged") or summary["status"] != "finished":
        log.warning(f"The run is {summary['verdict'] or summary['status']}. Using its step {checkpoint.step}.")
    return build_model(folder.config().model, tokenizer.vocab_size, checkpoint.weight), tokenizer


@torch.no_grad()
def build_model(
    config: ModelConfig, vocab_size: int, weights: Callable[[str, tuple[int, ...]], torch.Tensor]
) -> Decoder:
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
        model = Decoder(config, vocab_size)
    for name, parameter in model.named_parameters():
        parameter.copy_(weights(name, tuple(parameter.shape)))
    return model.eval()
