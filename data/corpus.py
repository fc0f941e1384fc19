"""The tokens that a config trains on: prepared once into the cache, found again, and mixed by weight."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from normlab.configs.errors import InputError
from normlab.configs.schema import DataConfig
from normlab.configs.storage import cache_folder
from normlab.data import nanogpt, shards
from normlab.data.prepare import Source, prepare, train_tokenizer
from normlab.data.shards import Prepared
from normlab.data.tokenizer import Tokenizer
from normlab.data.tokenizer_files import INFO_FILE, given_tokenizer, load_tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    parts: list[Prepared]
    weights: list[float] | None = None  # None: by size

    @property
    def tokenizer(self) -> Tokenizer:
        return self.parts[0].tokenizer

    @property
    def shares(self) -> np.ndarray:
        weights = np.array(self.weights or [len(part.train) for part in self.parts], float)
        return weights / weights.sum()

    @property
    def sha256(self) -> str:
        if len(self.parts) == 1:
            return self.parts[0].sha256
        mixture = [part.sha256 for part in self.parts], self.shares.round(9).tolist()
        return hashlib.sha256(repr(mixture).encode()).hexdigest()

    def unigram_losses(self) -> np.ndarray:
        """What each token costs, in nats, a model that knows only the training counts (add-one smoothed)."""
        counts = np.array([part.train_counts() + 1.0 for part in self.parts])
        return -np.log(self.shares @ (counts / counts.sum(1, keepdims=True)))


def open_corpus(config: DataConfig, known_sha256: str | None = None) -> Corpus:
    """`known_sha256` is the `data_sha256` of a run that goes on, and that must keep its tokens."""
    given = given_tokenizer(config.tokenizer)
    if not config.weights and not any(map(is_tokenized, config.sources)):
        return Corpus([_cached(Source.find(config.sources, config), given)])

    parts = {i: open_tokenized(name, config, given) for i, name in enumerate(config.sources) if is_tokenized(name)}
    texts = {i: Source.find([name], config) for i, name in enumerate(config.sources) if i not in parts}
    tokenizer = next((part.tokenizer for part in parts.values()), given) or _shared_tokenizer(list(texts.values()))
    if other := next((i for i, part in parts.items() if part.tokenizer.sha256 != tokenizer.sha256), None):
        raise InputError(
            f"{config.sources[other]} has another tokenizer than the other sources. Prepare it again with "
            f"--tokenizer {next(iter(parts.values())).folder / shards.TOKENIZER_FOLDER}."
        )
    parts |= {i: _cached(source, tokenizer) for i, source in texts.items()}
    return Corpus([parts[i] for i in sorted(parts)], config.weights)


def expected_vocab_size(config: DataConfig) -> int:
    """Without preparing the corpus, unless only that can tell."""
    if not any(map(is_tokenized, config.sources)) and config.tokenizer != "char":
        given = given_tokenizer(config.tokenizer)
        return given.vocab_size if given else config.vocab_size
    return open_corpus(config).tokenizer.vocab_size


def is_tokenized(name: str) -> bool:
    return bool(shards.is_ours(Path(name).expanduser()) or nanogpt.bin_files(name))


def open_tokenized(name: str, config: DataConfig, given: Tokenizer | None) -> Prepared:
    folder = Path(name).expanduser()
    part = Prepared(folder) if shards.is_ours(folder) else _cached(Source.find([name], config), given)
    if given and given.sha256 != part.tokenizer.sha256:
        log.warning(f"{name} brings its own tokenizer, so data.tokenizer={config.tokenizer} is not used.")
    elif unused := sorted(config.model_fields_set & {"tokenizer", "vocab_size", "val_fraction", "max_tokens"}):
        log.info(f"{name} is tokenized and split already, whatever data.{', data.'.join(unused)} may say.")
    return part


def _cached(source: Source, given: Tokenizer | None) -> Prepared:
    folder = cache_folder() / source.recipe(given)
    if (folder / shards.META_FILE).is_file():
        return prepare(source, given, folder)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):  # other ranks and jobs wait here, and then find the work done
        return prepare(source, given, folder)


def _shared_tokenizer(sources: list[Source]) -> Tokenizer:
    recipes = "".join(source.recipe(None) for source in sources)
    folder = cache_folder() / f"tokenizer-{hashlib.sha256(recipes.encode()).hexdigest()[:20]}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if not (folder / INFO_FILE).is_file():
            train_tokenizer(sources).save(folder)
    return load_tokenizer(folder)
