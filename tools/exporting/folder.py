"""Writing a Hugging Face folder. It gets its name only once it has passed its check."""

import errno
import json
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import transformers
from safetensors import SafetensorError

from normlab import __version__
from normlab.configs.storage import Json, sync, write_json
from normlab.data.shards import TOKENIZER_FOLDER
from normlab.tools.exporting import own_code
from normlab.tools.exporting.checking import check_export
from normlab.tools.exporting.folding import choose_class, fold
from normlab.tools.exporting.hub_tokenizers import write_hub_tokenizer
from normlab.tools.exporting.model_card import model_card
from normlab.tools.exporting.weights import write_weights
from normlab.training.hardware import DTYPES
from normlab.training.hub_models import CONFIG_FILE, EXPORT_FILE, EXPORT_VERSION
from normlab.training.pretrained import Pretrained


@dataclass(frozen=True)
class Options:
    dtype: str = "fp32"
    shard_mb: float = 5000
    own_code: bool = False


def export(source: Pretrained, out: Path, options: Options) -> str:
    """Returns what was done, and why."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # the check raises what matters
    out = out.resolve()
    draft, earlier = (out.with_name(f".{out.name}.{what}-{os.getpid()}") for what in ("unfinished", "replaced"))
    draft.mkdir(parents=True)
    try:
        outcome = _write(source, draft, options)
        for path in draft.rglob("*"):
            sync(path)
        if out.exists():
            out.rename(earlier)
        draft.rename(out)
        shutil.rmtree(earlier, ignore_errors=True)
    except SafetensorError as error:
        if "os error" not in str(error):
            raise
        raise OSError(errno.ENOSPC, f"writing the weights failed ({error})", str(out)) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return outcome


def _write(source: Pretrained, folder: Path, options: Options) -> str:
    stock, reason = (None, "--own-code asked for it") if options.own_code else choose_class(source.config)
    held = fold(source, stock) if stock else source
    held = replace(held, config=held.config.model_copy(update={"dropout": 0.0, "attention_dropout": None}))
    dtype, end_id = DTYPES[options.dtype], source.tokenizer.end_id
    if stock:
        settings = {
            "architectures": [stock.architecture],
            "model_type": stock.model_type,
            **stock.settings(held.config),
        }
    else:
        settings = own_code.settings(held.config)
        (folder / f"{own_code.MODULE}.py").write_text(own_code.modelling_code(), encoding="utf-8")
    settings |= {
        "vocab_size": held.vocab_size,
        "tie_word_embeddings": held.config.tie_embeddings,
        "bos_token_id": None,
        "eos_token_id": end_id,
        "pad_token_id": None,  # transformers would freeze that row of the embeddings
        "dtype": str(dtype).removeprefix("torch."),
        "normlab_version": __version__,
    }
    _write_plain_json(folder / CONFIG_FILE, settings)
    _write_plain_json(folder / "generation_config.json", {"eos_token_id": end_id, "pad_token_id": end_id})
    write_weights(held, stock, settings, dtype, int(options.shard_mb * 1e6), folder)
    write_hub_tokenizer(source.tokenizer, folder, source.config.seq_len)
    source.tokenizer.save(folder / TOKENIZER_FOLDER)
    record = {"model": held.config.model_dump(mode="json"), "run": source.facts, "options": vars(options)}
    write_json(folder / EXPORT_FILE, record, EXPORT_VERSION)

    difference, architecture = check_export(source, folder, dtype), settings["architectures"][0]
    card = model_card(source, architecture, reason, stock is None, difference)
    (folder / "README.md").write_text(card, encoding="utf-8")
    how = f"as {architecture}, with no remote code" if stock else "with its own code, for trust_remote_code=True"
    return f"{how}: {reason}.\nChecked in transformers: the same token ids, and logits within {difference:.1e}."


def _write_plain_json(path: Path, content: Json) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n")
