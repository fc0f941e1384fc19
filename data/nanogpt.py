"""nanoGPT's train.bin and val.bin, used as they are."""

import json
import logging
import pickle
import shutil
from pathlib import Path
from typing import NoReturn

import numpy as np

from normlab.configs.errors import InputError
from normlab.data import shards
from normlab.data.files import SourceFile
from normlab.data.tokenizer import CharTokenizer, IdTokenizer, Tokenizer

log = logging.getLogger(__name__)

DTYPE = np.dtype("<u2")


def bin_files(source: str) -> list[SourceFile] | None:
    """train.bin, val.bin and any meta.pkl, where `source` is their folder or one of the two."""
    path = Path(source).expanduser()
    folder = path.parent if path.name in ("train.bin", "val.bin") else path
    if not (folder / "train.bin").is_file():
        return None
    if not (folder / "val.bin").is_file():
        raise InputError(f"{folder} has train.bin but no val.bin. Run nanoGPT's prepare.py to its end.")
    paths = [folder / name for name in ("train.bin", "val.bin", "meta.pkl")]
    return [SourceFile.local(each) for each in paths if each.is_file()]


def adopt_bins(files: list[SourceFile], given: Tokenizer | None, folder: Path, recipe: str, copy: bool) -> None:
    """Make `folder` a prepared one whose two shards are the bins."""
    if odd := next((file for file in files[:2] if file.size % DTYPE.itemsize or not file.size), None):
        raise InputError(f"{odd} does not hold 16-bit tokens. Run nanoGPT's prepare.py again.")
    writers = {}
    for side, file in zip(shards.SIDES, files, strict=False):
        shard = shards.shard_path(folder, side, 0)
        shard.unlink(missing_ok=True)
        if copy:
            shutil.copyfile(file.location, shard)
        else:
            shard.symlink_to(file.location)
        writers[side] = [shard]
    largest = max(int(np.memmap(file.location, DTYPE, "r").max()) for file in files[:2])
    tokenizer = _characters(files[2]) if len(files) == 3 else given
    if tokenizer is None:
        log.warning(
            f"{files[0]} names no tokenizer, so its tokens are read and written as numbers. "
            "For nanoGPT's usual one, set data.tokenizer=hf://openai-community/gpt2."
        )
        tokenizer = IdTokenizer(json.dumps({"vocab_size": largest + 1}).encode())
    if largest >= tokenizer.vocab_size:
        raise InputError(f"{files[0]} has id {largest}, past the tokenizer's last. Name its own in data.tokenizer.")
    tokenizer.save(folder / shards.TOKENIZER_FOLDER)
    shards.finish_folder(folder, tokenizer, DTYPE, writers, {"documents": None, "recipe": recipe})


class _PlainValues(pickle.Unpickler):
    """Without classes or functions, a pickle can run no code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def _characters(meta: SourceFile) -> Tokenizer:
    try:
        with meta.open_bytes() as file:
            by_id = _PlainValues(file).load()["itos"]
        characters = [chr(ord(by_id[token])) for token in range(len(by_id))]
    except (pickle.UnpicklingError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{meta} is not nanoGPT's table of characters ({error}). Move it away.") from None
    return CharTokenizer(json.dumps(characters).encode())
