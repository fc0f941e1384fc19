"""Making a prepared folder from sources: what goes into it, and what can be taken from an earlier try."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from normlab.common.errors import InputError
from normlab.common.storage import Json, read_json
from normlab.configs.schema import DataConfig
from normlab.data import shards
from normlab.data.adopting import adopt_tokens
from normlab.data.documents import Document
from normlab.data.files import SourceFile
from normlab.data.formats import nanogpt
from normlab.data.formats.readers import READERS, may_be_plain_text, read_documents
from normlab.data.formats.records import SKIP_ADVICE, Reading
from normlab.data.formats.separated import warn_of_markers
from normlab.data.formats.token_files import has_header, index_of
from normlab.data.formats.token_width import find_dtype
from normlab.data.formats.wet import is_wet
from normlab.data.named_splits import NamedSplit, split_sources
from normlab.data.sources import find_files, find_token_files
from normlab.data.split import SURVEYED_DOCUMENTS, Split, plan_split
from normlab.data.tokenizer import CharTokenizer, SentencePieceTokenizer, Tokenizer
from normlab.data.tokenizer_files import load_tokenizer
from normlab.data.tokenizing import tokenize

log = logging.getLogger(__name__)

SAMPLE_CHARS = 16_000_000  # what a tokenizer is trained on, at most
SAMPLED_REMOTE_FILES = 4
_READING_KEYS = {"val_fraction", "text_field", "encoding", "max_tokens"}
# Under data.max_tokens, a text file is read no further than this many characters a token, or than the minimum.
CHARS_PER_CAPPED_TOKEN = 16
MIN_CAPPED_CHARS = 1 << 20
# Version 1 takes no notice of a folder's own split or of WET headers, splits between whole documents only, and reads
# every train.bin as 16 bits. Runs that began on its tokens go on with them.
READING_VERSION = 2


@dataclass
class Source:
    """The files behind one prepared folder."""

    files: list[SourceFile]
    config: DataConfig
    is_nanogpt: bool = False  # in reading version 1
    holds_tokens: bool = False
    val_files: list[SourceFile] = field(default_factory=list)  # those of `files` that the user set aside
    names: Sequence[str] = ()  # as data.source has them
    reading_version: int = READING_VERSION

    @classmethod
    def find(cls, names: Sequence[str], config: DataConfig, is_quiet: bool = False) -> "Source":
        tokens = {name: find_token_files(name, config) for name in names}
        holds_tokens = any(tokens.values())
        if holds_tokens and (text := next((name for name in names if not tokens[name]), None)):
            raise InputError(f"{text} holds no tokens, and the other sources do. Prepare them apart.")
        found = {name: tokens[name] or find_files([name], config) for name in names}
        if empty := next((name for name in names if not found[name]), None):
            raise InputError(f"{empty} holds no files. Check the path.")
        if "builtin" in names or (config.split and not holds_tokens):
            sides = NamedSplit(list(dict.fromkeys(file for files in found.values() for file in files)))
        else:
            sides = split_sources(list(found.values()))
        if not is_quiet:
            sides.report()
            if not holds_tokens:
                check_separator(sides.train, config)
        return cls([*sides.val, *sides.train], config, holds_tokens=holds_tokens, val_files=sides.val, names=names)

    @classmethod
    def find_version_1(cls, names: Sequence[str], config: DataConfig) -> "Source":
        if len(names) == 1 and (bins := nanogpt.bin_files(names[0])):
            return cls(bins, config, is_nanogpt=True, holds_tokens=True, names=names, reading_version=1)
        files = find_files(names, config, reading_version=1)
        if files and not files[0].is_remote and files[0].format not in set(READERS) - {".wet"} and is_wet(files[0]):
            files = [replace(file, read_as=".txt") if file.format == files[0].format else file for file in files]
        return cls(files, config, names=names, reading_version=1)

    def __str__(self) -> str:
        return ", ".join(self.names)

    def in_version_1(self) -> "Source | None":
        """None where that version cannot have prepared it."""
        if self.reading_version == 1 or not self.names or self.config.separator:
            return None
        if self.holds_tokens and not (len(self.names) == 1 and nanogpt.has_both_bins(self.names[0])):
            return None
        try:
            return Source.find_version_1(self.names, self.config)
        except InputError:
            return None

    def is_read_alike_today(self, documents: int | None = None) -> bool:
        """Of a source in version 1. The count of its `documents`, if known, can save reading them."""
        try:
            today = Source.find(self.names, self.config, is_quiet=True)
            if self.is_nanogpt:
                bins = [Path(file.location) for file in self.files[:2]]
                dtype = self.config.token_dtype or find_dtype(bins)
                return dtype == nanogpt.DTYPE and not any(map(has_header, bins)) and not self.config.max_tokens
            if today.holds_tokens or today.val_files or today.files != self.files:
                return False
            if documents and (documents > SURVEYED_DOCUMENTS or self.files[0].is_remote):
                return True
            return today.split == self.split
        except InputError:
            return False

    @property
    def train_files(self) -> list[SourceFile]:
        val_files = set(self.val_files)
        return [file for file in self.files if file not in val_files]

    def recipe(self, tokenizer: Tokenizer | None) -> str:
        """Changes with anything that changes the tokens."""
        config = self.config
        made_by = tokenizer.sha256 if tokenizer else [config.tokenizer, config.tokenizer == "bpe" and config.vocab_size]
        settings = [config.model_dump(include=_READING_KEYS), config.weights is not None, made_by]
        files = self.files
        if self.reading_version > 1:
            settings += [self.reading_version, config.separator, config.token_dtype, len(self.val_files)]
            if self.holds_tokens:
                companions = [nanogpt.meta_beside(self.train_files[0]), *(index_of(Path(f.location)) for f in files)]
                files = [*files, *(SourceFile.local(path) for path in companions if path)]
        stamps = [(file.location, file.size, file.stamp) for file in files]
        return hashlib.sha256(json.dumps([shards.FORMAT_VERSION, settings, stamps]).encode()).hexdigest()[:20]

    def documents(self, files: Sequence[SourceFile]) -> Iterator[Document]:
        return (document for file in files for document in read_documents(Reading(file, self.config)))

    @cached_property
    def split(self) -> Split:
        config = self.config
        if self.val_files:
            return Split(config.val_fraction, val_files=frozenset(self.val_files))
        # The sources of a mixture must agree on each document's side, so none picks its own.
        may_pick = config.weights is None
        if self.reading_version == 1:
            return plan_split(self.documents(self.files), config.val_fraction, may_pick, may_cut=False)
        enough = max(config.max_tokens * CHARS_PER_CAPPED_TOKEN, MIN_CAPPED_CHARS) if config.max_tokens else None
        return plan_split(self.documents(self.files), config.val_fraction, may_pick, enough_chars=enough)

    def sample(self, chars: int) -> Iterator[str]:
        """Training text: all of a small source, else the head of each file in proportion to its size."""
        files = self.files[:SAMPLED_REMOTE_FILES] if self.files[0].is_remote else self.train_files
        chars_per_byte = chars / max(sum(file.size for file in files), 1)
        allowance = 0.0
        for file in files:
            allowance += file.size * chars_per_byte
            if allowance <= 0:
                continue
            split = self.split.of_file(file)
            for piece in (piece for document in self.documents([file]) for piece in split.pieces(document)):
                if piece.side == "train":
                    yield piece.text
                    allowance -= len(piece.text)
                    if allowance <= 0:
                        break


def check_separator(files: Sequence[SourceFile], config: DataConfig) -> None:
    """Warns where `data.separator` seems to be missing, or does nothing."""
    text_files = list(filter(may_be_plain_text, files))
    if not config.separator:
        warn_of_markers([file for file in text_files if not file.is_remote], config)
    elif not text_files:
        log.warning("data.separator is not used: it cuts text files, and this source has records.")


def prepare(source: Source, given: Tokenizer | None, folder: Path, standalone: bool = False) -> shards.Prepared:
    """The caller holds the folder's lock. A `standalone` folder links to nothing outside it."""
    if not (folder / shards.META_FILE).is_file():
        output = shards.output_folder(folder)
        output.check()
        state = _resumable_state(source, given, folder)
        output.write_record(state, shards.FORMAT_VERSION)
        recipe = state["recipe"]
        if source.is_nanogpt:
            nanogpt.adopt_bins(source.files, given, folder, recipe, copy=standalone)
        elif source.holds_tokens:
            files = NamedSplit(source.train_files, source.val_files)
            adopt_tokens(files, source.config, given, folder, recipe, copy=standalone)
        else:
            if not state.get("has_tokenizer"):
                shards.save_tokenizer(folder, given or train_tokenizer([source]))
                output.write_record(state | {"has_tokenizer": True}, shards.FORMAT_VERSION)
            tokenizer = load_tokenizer(folder / shards.TOKENIZER_FOLDER)
            tokenize(source.files, source.config, source.split, tokenizer, folder, recipe)
    return _with_its_losses_told(shards.Prepared(folder), source.config)


def _resumable_state(source: Source, given: Tokenizer | None, folder: Path) -> Json:
    """What an earlier try left, if it read the same files in the same way."""
    fresh = {"recipe": source.recipe(given)}
    if not (folder / shards.PROGRESS_FILE).is_file():
        return fresh
    state = read_json(folder / shards.PROGRESS_FILE, shards.FORMAT_VERSION)
    if state.get("recipe") == fresh["recipe"]:
        return state
    earlier = source.in_version_1()
    if earlier and state.get("recipe") == earlier.recipe(given) and earlier.is_read_alike_today():
        return state | fresh
    return fresh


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
