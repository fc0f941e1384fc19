"""Prepared data for a config: made once, then found again."""

import hashlib
import json
import os
from pathlib import Path

from filelock import FileLock

from normlab.configs.schema import DataConfig
from normlab.data import shards
from normlab.data.prepare import prepare
from normlab.data.sources import find_files
from normlab.data.tokenizer import given_tokenizer


def cache_folder() -> Path:
    if os.environ.get("NORMLAB_CACHE"):
        return Path(os.environ["NORMLAB_CACHE"]).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "normlab"


def open_corpus(config: DataConfig) -> shards.Prepared:
    if len(config.sources) == 1 and (Path(config.sources[0]) / shards.META_FILE).is_file():
        return shards.Prepared(Path(config.sources[0]))
    files = find_files(config.sources)
    folder = cache_folder() / _cache_key(files, config)
    if not (folder / shards.META_FILE).is_file():
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):  # other ranks and jobs wait here, and then find the work done
            if not (folder / shards.META_FILE).is_file():
                prepare(files, config, folder)
    return shards.Prepared(folder)


def _cache_key(files: list[Path], config: DataConfig) -> str:
    settings = config.model_dump(exclude={"source"} if config.tokenizer == "bpe" else {"source", "vocab_size"})
    tokenizer = given_tokenizer(config.tokenizer)
    # The change time also moves where a tool restores the modification time.
    stats = [(str(path), (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path in files]
    recipe = json.dumps([shards.FORMAT_VERSION, settings, tokenizer and tokenizer.sha256, stats], sort_keys=True)
    return hashlib.sha256(recipe.encode()).hexdigest()[:20]
