"""Making a prepared folder from sources: what goes into it, and what can be taken from an earlier try."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from normlab.configs.errors import InputError
from normlab.configs.schema import DataConfig
from normlab.configs.storage import read_json, write_json
from normlab.data import nanogpt, shards
from normlab.data.documents import Document
from normlab.data.files import SourceFile
from normlab.data.readers import read_documents
from normlab.data.records import SKIP_ADVICE, Reading
from normlab.data.sources import find_files
from normlab.data.split import Split, plan_split
from normlab.data.tokenizer import CharTokenizer, SentencePieceTokenizer, Tokenizer
from normlab.data.tokenizer_files import load_tokenizer
from normlab.data.tokenizing import tokenize

log = logging.getLogger(__name__)

SAMPLE_CHARS = 16_000_000  # what a tokenizer is trained on, at most
SAMPLED_REMOTE_FILES = 4
_READING_KEYS = {"val_fraction", "text_field", "encoding", "max_tokens"}


@dataclass
class Source:
    """The files behind one prepared folder."""

    files: list[SourceFile]
    config: DataConfig
    is_nanogpt: bool = False

    @classmethod
    def find(cls, names: Sequence[str], config: DataConfig) -> "Source":
        if len(names) == 1 and (bins := nanogpt.bin_files(names[0])):
            if config.max_tokens:
                raise InputError(f"{names[0]} holds tokens already, so data.max_tokens cannot apply. Remove it.")
            return cls(bins, config, is_nanogpt=True)
        return cls(find_files(names, config), config)

    def recipe(self, tokenizer: Tokenizer | None) -> str:
        """Changes with anything that changes the tokens."""
        config = self.config
        made_by = tokenizer.sha256 if tokenizer else [config.tokenizer, config.tokenizer == "bpe" and config.vocab_size]
        settings = [config.model_dump(include=_READING_KEYS), config.weights is not None, made_by]
        stamps = [(file.location, file.size, file.stamp) for file in self.files]
        return hashlib.sha256(json.dumps([shards.FORMAT_VERSION, settings, stamps]).encode()).hexdigest()[:20]

    def documents(self, files: Sequence[SourceFile]) -> Iterator[Document]:
        return (document for file in files for document in read_documents(Reading(file, self.config)))

    @cached_property
    def split(self) -> Split:
        # The sources of a mixture must agree on each document's side, so none picks its own.
        return plan_split(self.documents(self.files), self.config.val_fraction, may_pick=self.config.weights is None)

    def sample(self, chars: int) -> Iterator[str]:
        """Training text: all of a small source, else the head of each file in proportion to its size."""
        files = self.files[:SAMPLED_REMOTE_FILES] if self.files[0].is_remote else self.files
        chars_per_byte, allowance = chars / max(sum(file.size for file in files), 1), 0.0
        for file in files:
            allowance += file.size * chars_per_byte
            for piece in (p for doc in self.documents([file] * (allowance > 0)) for p in self.split.pieces(doc)):
                if piece.side == "train":
                    yield piece.text
                    allowance -= len(piece.text)
                    if allowance <= 0:
                        break


def prepare(source: Source, given: Tokenizer | None, folder: Path, standalone: bool = False) -> shards.Prepared:
    """The caller holds the folder's lock. A `standalone` folder links to nothing outside it."""
    if not (folder / shards.META_FILE).is_file():
        recipe, state = source.recipe(given), folder / shards.PROGRESS_FILE
        earlier = read_json(state, shards.FORMAT_VERSION) if state.is_file() else {}
        if earlier.get("recipe") != recipe:
            write_json(state, earlier := {"recipe": recipe}, shards.FORMAT_VERSION)
        if source.is_nanogpt:
            nanogpt.adopt_bins(source.files, given, folder, recipe, copy=standalone)
        else:
            if not earlier.get("has_tokenizer"):
                (given or train_tokenizer([source])).save(folder / shards.TOKENIZER_FOLDER)
                write_json(state, {"recipe": recipe, "has_tokenizer": True}, shards.FORMAT_VERSION)
            tokenizer = load_tokenizer(folder / shards.TOKENIZER_FOLDER)
            tokenize(source.files, source.config, source.split, tokenizer, folder, recipe)
    return _with_its_losses_told(shards.Prepared(folder), source.config)


def _with_its_losses_told(prepared: shards.Prepared, config: DataConfig) -> shards.Prepared:
    meta = prepared.meta
    if meta.get("skipped_records"):
        if not config.skip_broken:
            raise InputError(f"{meta['first_skipped']} {SKIP_ADVICE}")
        log.warning(f"Skipped {meta['skipped_records']:,} broken record(s). The first is {meta['first_skipped']}")
    if meta.get("empty_records"):
        log.warning(f"Left out {meta['empty_records']:,} record(s) whose text is empty.")
    return prepared


def train_tokenizer(sources: Sequence[Source]) -> Tokenizer:
    config = sources[0].config
    sample = [text for source in sources for text in source.sample(SAMPLE_CHARS // len(sources))]
    if config.tokenizer == "char":
        return CharTokenizer.train(sample)
    log.info(f"Training a {config.vocab_size:,}-entry tokenizer on {sum(map(len, sample)):,} characters")
    tokenizer = SentencePieceTokenizer.train(sample, config.vocab_size)
    if tokenizer.vocab_size < config.vocab_size:
        log.warning(f"The corpus fills only {tokenizer.vocab_size:,} of the {config.vocab_size:,} tokenizer entries.")
    return tokenizer
