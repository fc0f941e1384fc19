"""The tokens that a config trains on: prepared once into the cache, found again, and mixed by weight."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from normlab.common.errors import InputError
from normlab.configs.schema import DataConfig
from normlab.data import cache, shards
from normlab.data.files import HUB_PREFIX
from normlab.data.formats import nanogpt
from normlab.data.prepare import Source
from normlab.data.shards import Prepared
from normlab.data.sources import find_token_files
from normlab.data.tokenizer import JsonTokenizer, SentencePieceTokenizer, Tokenizer
from normlab.data.tokenizer_files import given_tokenizer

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


Part = Source | Path  # a path is a folder that `prepare` wrote
Opener = Callable[[Source, Tokenizer | None], Prepared]


def open_corpus(config: DataConfig, known_sha256: str | None = None) -> Corpus:
    """`known_sha256` is the `data_sha256` of a run that goes on, and that must keep its tokens."""
    given = given_tokenizer(config.tokenizer)
    if known_sha256 and (kept := _version_1_corpus(config, given, known_sha256, may_prepare=False)):
        return kept
    try:
        corpus = _open(_find_parts(config), config, given, cache.open_source)
    except InputError:
        if known_sha256 and (kept := _version_1_corpus(config, given, known_sha256, may_prepare=True)):
            return kept
        raise
    if known_sha256 and corpus.sha256 != known_sha256:
        return _version_1_corpus(config, given, known_sha256, may_prepare=True) or corpus
    return corpus


def find_corpus(config: DataConfig, sha256: str) -> Corpus | None:
    """The corpus with this hash, if it is prepared already."""
    given = given_tokenizer(config.tokenizer)
    if kept := _version_1_corpus(config, given, sha256, may_prepare=False):
        return kept
    try:
        corpus = _open(_find_parts(config), config, given, cache.find_source, may_prepare=False)
    except cache.NotCached:
        return None
    return corpus if corpus.sha256 == sha256 else None


def expected_vocab_size(config: DataConfig) -> int:
    """Without preparing the corpus, unless only that can tell."""
    if not any(is_tokenized(name, config) for name in config.sources) and config.tokenizer != "char":
        given = given_tokenizer(config.tokenizer)
        return given.vocab_size if given else config.vocab_size
    return open_corpus(config).tokenizer.vocab_size


def is_tokenized(name: str, config: DataConfig | None = None) -> bool:
    return is_prepared(name) or bool(find_token_files(name, config or DataConfig()))


def is_prepared(name: str) -> bool:
    return not name.startswith(HUB_PREFIX) and shards.is_ours(Path(name).expanduser())


def open_tokenized(name: str, config: DataConfig, given: Tokenizer | None) -> Prepared:
    part = Path(name).expanduser() if is_prepared(name) else Source.find([name], config)
    return _open_tokens(part, config, given, cache.open_source)


def _find_parts(config: DataConfig) -> list[Part]:
    """Without weights, a list of text files is one source, and so is a list of token files."""
    names = config.sources
    if len(names) > 1 and not config.weights and not any(map(_has_own_tokens_and_split, names)):
        kinds = {is_tokenized(name, config) for name in names}
        if len(kinds) == 1:
            return [Source.find(names, config)]
    return [Path(name).expanduser() if is_prepared(name) else Source.find([name], config) for name in names]


def _has_own_tokens_and_split(name: str) -> bool:
    return is_prepared(name) or (Path(name).expanduser().is_dir() and nanogpt.has_both_bins(name))


def _version_1_parts(config: DataConfig) -> list[Part]:
    names = config.sources
    if not config.weights and not any(is_prepared(name) or nanogpt.bin_files(name) for name in names):
        return [Source.find_version_1(names, config)]
    return [Path(name).expanduser() if is_prepared(name) else Source.find_version_1([name], config) for name in names]


def _version_1_corpus(config: DataConfig, given: Tokenizer | None, sha256: str, may_prepare: bool) -> Corpus | None:
    """The sources by the rules of reading version 1, if that gives these very tokens."""
    if config.separator or all(map(is_prepared, config.sources)):
        return None
    tokenizer = given
    if isinstance(given, JsonTokenizer | SentencePieceTokenizer) and not given.has_default_end:
        tokenizer = type(given)(given.definition)  # version 1 takes no end token from a tokenizer's folder
    opener = cache.open_source if may_prepare else cache.find_source
    try:
        parts = _version_1_parts(config)
        sources = [part for part in parts if isinstance(part, Source)]
        if may_prepare and tokenizer is given and len(parts) == 1 and sources[0].is_read_alike_today():
            return None  # it would be prepared again for the same tokens
        corpus = _open(parts, config, tokenizer, opener, may_prepare)
    except (InputError, cache.NotCached):
        return None
    if corpus.sha256 != sha256:
        return None
    entries = [(part, each) for part, each in zip(parts, corpus.parts, strict=True) if isinstance(part, Source)]
    if tokenizer is not given or not all(cache.is_current(*entry) for entry in entries):
        log.warning(
            "This run keeps the tokens that it began on. A new run reads data.source differently (its own split, "
            "format, end token or validation share), so their losses do not compare."
        )
    return corpus


def _open(
    parts: list[Part], config: DataConfig, given: Tokenizer | None, opener: Opener, may_prepare: bool = True
) -> Corpus:
    texts = {i: part for i, part in enumerate(parts) if isinstance(part, Source) and not part.holds_tokens}
    if len(parts) == len(texts) == 1 and not config.weights:
        return Corpus([opener(texts[0], given)])
    opened = {i: _open_tokens(part, config, given, opener) for i, part in enumerate(parts) if i not in texts}
    if opened:
        tokenizer = _common_tokenizer(list(opened.values()), [parts[i] for i in opened])
    else:
        tokenizer = given or cache.shared_tokenizer(list(texts.values()), may_prepare)
    if texts and tokenizer.kind == "ids":
        raise InputError("Text cannot be mixed with tokens whose tokenizer is unknown. Name it in data.tokenizer.")
    opened |= {i: opener(source, tokenizer) for i, source in texts.items()}
    return Corpus([opened[i] for i in sorted(opened)], config.weights)


def _open_tokens(part: Part, config: DataConfig, given: Tokenizer | None, opener: Opener) -> Prepared:
    prepared = Prepared(part) if isinstance(part, Path) else opener(part, given)
    settled = {"vocab_size"}
    if isinstance(part, Path):
        settled |= {"tokenizer", "val_fraction", "max_tokens"}
    unused = sorted(key for key in settled & config.model_fields_set if getattr(config, key) is not None)
    if given and given.sha256 != prepared.tokenizer.sha256:
        log.warning(f"{part} brings its own tokenizer, so data.tokenizer={config.tokenizer} is not used.")
    elif unused:
        log.info(f"{part} is tokenized and split already, whatever data.{', data.'.join(unused)} may say.")
    return prepared


def _common_tokenizer(opened: list[Prepared], parts: list[Part]) -> Tokenizer:
    if all(each.tokenizer.kind == "ids" for each in opened):  # each knows only its own largest id
        widest = max((each.tokenizer for each in opened), key=lambda tokenizer: tokenizer.vocab_size)
        for each in opened:
            each.tokenizer = widest
    for part, each in zip(parts, opened, strict=True):
        if each.tokenizer.sha256 != opened[0].tokenizer.sha256:
            raise InputError(
                f"{part} has another tokenizer than {parts[0]}. Name one for all token files in data.tokenizer, or "
                f"prepare it again with --tokenizer {opened[0].folder / shards.TOKENIZER_FOLDER}."
            )
    return opened[0].tokenizer
