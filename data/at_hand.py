"""The tokens of a stored run, where they can be had in moments and without the network."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from normlab.common.errors import InputError
from normlab.common.storage import cache_folder, read_json
from normlab.configs.schema import DataConfig
from normlab.data import shards
from normlab.data.corpus import Corpus, find_corpus, is_prepared, open_corpus
from normlab.data.files import HUB_PREFIX
from normlab.data.prepare import Source
from normlab.data.shards import Prepared
from normlab.data.tokenizer_files import MADE_KINDS, is_hub_name

MAX_PREPARED_BYTES = 1 << 21  # sources up to this size are prepared again if the cache has lost them


def corpus_at_hand(config: DataConfig, sha256: str) -> Corpus | None:
    """None unless it has this very hash."""
    with _quietly():
        for find in (_by_hash, _by_config):
            with suppress(InputError, OSError):
                corpus = find(config, sha256)
                if corpus and corpus.sha256 == sha256:
                    return corpus
    return None


def _by_hash(config: DataConfig, sha256: str) -> Corpus | None:
    """The cache knows the tokens of a single source from any working folder, and after its files are gone."""
    for path in cache_folder().glob(f"*/{shards.META_FILE}"):
        with suppress(InputError, OSError):
            meta = read_json(path, shards.FORMAT_VERSION)
            if sha256 in (meta.get("tokens_sha256"), meta.get("source_sha256")):
                return Corpus([Prepared(path.parent)])
    return None


def _by_config(config: DataConfig, sha256: str) -> Corpus | None:
    is_remote_tokenizer = config.tokenizer not in MADE_KINDS and is_hub_name(config.tokenizer)
    if is_remote_tokenizer or any(name.startswith(HUB_PREFIX) for name in config.sources):
        return None
    if corpus := find_corpus(config, sha256):
        return corpus
    sources = [Source.find([name], config, is_quiet=True) for name in config.sources if not is_prepared(name)]
    if sum(file.size for source in sources for file in source.files) <= MAX_PREPARED_BYTES:
        return open_corpus(config, sha256)
    return None


@contextmanager
def _quietly() -> Iterator[None]:
    """What is said on opening a corpus is meant for someone who is about to train on it."""
    logger = logging.getLogger("normlab.data")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
