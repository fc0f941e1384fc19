"""Tokenizers. Those that normlab makes are lossless: decode(encode(s)) is s for any string."""

import hashlib
import io
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece

from normlab.configs.errors import InputError, suggest
from normlab.configs.storage import read_json, write_atomically, write_json

FORMAT_VERSION = 1
INFO_FILE = "normlab_tokenizer.json"
TRAINED_KINDS = ("bpe", "char", "byte")
END_PIECE = "<|endoftext|>"
SPACE_MARK = "\u2581"  # sentencepiece's spelling of a space


class Tokenizer(ABC):
    kind: str
    file_name: str | None  # where `definition` is stored
    definition = b""
    vocab_size: int
    end_id: int | None  # separates documents; no text encodes to it

    @abstractmethod
    def encode_array(self, text: str) -> np.ndarray: ...

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str: ...

    def encode(self, text: str) -> list[int]:
        return self.encode_array(text).tolist()

    def encode_continuation(self, text: str) -> np.ndarray:
        """The ids of `text` in the middle of a document, where a tokenizer must not mark a start."""
        return self.encode_array(text)

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.definition).hexdigest()

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if self.file_name:
            write_atomically(folder / self.file_name, self.definition)
        write_json(folder / INFO_FILE, {"kind": self.kind, "vocab_size": self.vocab_size}, FORMAT_VERSION)


class ByteTokenizer(Tokenizer):
    kind, file_name = "byte", None
    vocab_size, end_id = 257, 256

    def encode_array(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(int(token) for token in ids if token != self.end_id).decode(errors="replace")


class CharTokenizer(Tokenizer):
    """The corpus's characters in order, as in nanoGPT, then the end token, a byte mark and four digits.

    Any other character is spelled byte by byte, each as the mark and four base-4 digits. That takes 5 entries where
    byte tokens would take 256, and entries that never occur do change how a small model trains.
    """

    kind, file_name = "char", "characters.json"

    def __init__(self, definition: bytes) -> None:
        self.definition = definition
        self.characters: list[str] = json.loads(definition)
        self.end_id = len(self.characters)
        self.vocab_size = self.end_id + 6
        self._ids = _Spelling(self.characters)
        # Surrogates cannot be in a text, so they stand for the mark and the digits until those are read.
        self._pieces = [*self.characters, "", *map(chr, range(0xD800, 0xD805))]

    @classmethod
    def train(cls, sample: Sequence[str]) -> "CharTokenizer":
        return cls(json.dumps(sorted(set().union(*sample))).encode())

    def encode_array(self, text: str) -> np.ndarray:
        return np.frombuffer(text.translate(self._ids).encode("utf-32-le", "surrogatepass"), "<u4")

    def decode(self, ids: Iterable[int]) -> str:
        return re.sub("[\ud800-\ud804]+", _read_spelled_bytes, "".join(self._pieces[token] for token in ids))


class _Spelling(dict[int, str]):
    """A table for str.translate, which writes each id as the character with that number."""

    def __init__(self, characters: list[str]) -> None:
        super().__init__({ord(char): chr(token) for token, char in enumerate(characters)})
        self.mark = len(characters) + 1

    def __missing__(self, codepoint: int) -> str:
        digits = ((byte >> shift & 3 for shift in (6, 4, 2, 0)) for byte in chr(codepoint).encode())
        return "".join(chr(self.mark) + "".join(chr(self.mark + 1 + digit) for digit in byte) for byte in digits)


def _read_spelled_bytes(spelling: re.Match[str]) -> str:
    stray, *spelled = "".join(str(ord(char) - 0xD801) for char in spelling[0]).split("-1")
    content = [int(digits, 4) if len(digits) == 4 else 0xFF for digits in spelled]  # 0xFF is never valid UTF-8
    return bytes([0xFF] * bool(stray) + content).decode(errors="replace")


class SentencePieceTokenizer(Tokenizer):
    kind, file_name = "sentencepiece", "tokenizer.model"

    def __init__(self, definition: bytes) -> None:
        self.definition = definition
        self.processor = sentencepiece.SentencePieceProcessor(model_proto=definition)
        self.vocab_size = self.processor.vocab_size()
        self.end_id = self.processor.eos_id() if self.processor.eos_id() >= 0 else None
        self._mark_ids = [self.processor.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()]
        self._has_bytes = all(map(self.processor.is_byte, self._mark_ids))
        self._marks_start = self.processor.decode(self.encode(" a")) != " a" or self.processor.normalize("a") != "a"

    @classmethod
    def train(cls, sample: Sequence[str], vocab_size: int) -> "SentencePieceTokenizer":
        # sentencepiece wants an entry for every character it sees. Rare ones are hidden, and fall back to bytes.
        counts = np.zeros(0x110000, np.int64)
        for text in sample:
            np.add.at(counts, np.frombuffer(text.encode("utf-32-le"), "<u4"), 1)
        seen = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        hidden = dict.fromkeys([0, *seen[(vocab_size - 258) * 3 // 4 :].tolist()], "\t")
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["a ", *(text.translate(hidden) for text in sample)]),  # never empty
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            allow_whitespace_only_pieces=True,
            split_digits=True,
            max_sentence_length=1 << 30,
            bos_id=-1,
            eos_id=1,
            eos_piece=END_PIECE,
            minloglevel=2,
        )
        return cls(model.getvalue())

    def encode_array(self, text: str) -> np.ndarray:
        if SPACE_MARK not in text or not self._has_bytes:
            return self.processor.encode(text, return_type="numpy")
        # Left to sentencepiece, a literal U+2581 would come back as a space.
        first, *rest = text.split(SPACE_MARK)
        ids = self.encode(first)
        for part in rest:
            ids += self._mark_ids + self.encode_continuation(part).tolist()
        return np.array(ids, np.int32)

    def encode_continuation(self, text: str) -> np.ndarray:
        return encode_after_a_word(self, text) if self._marks_start else self.encode_array(text)

    def decode(self, ids: Iterable[int]) -> str:
        return self.processor.decode([int(token) for token in ids])


def encode_after_a_word(tokenizer: Tokenizer, text: str) -> np.ndarray:
    """Keep a tokenizer from treating `text` as a start, by encoding it behind a word and dropping that word."""
    word, ids = tokenizer.encode_array("0"), tokenizer.encode_array("0" + text)
    return ids[len(word) :] if np.array_equal(ids[: len(word)], word) else tokenizer.encode_array(text)


_KINDS: dict[str, Any] = {kind.kind: kind for kind in (ByteTokenizer, CharTokenizer, SentencePieceTokenizer)}


def load_tokenizer(folder: Path) -> Tokenizer:
    """The tokenizer that `Tokenizer.save` wrote."""
    kind = _KINDS[read_json(folder / INFO_FILE, FORMAT_VERSION)["kind"]]
    return _from_file(kind, folder / kind.file_name) if kind.file_name else kind()


def given_tokenizer(name: str) -> Tokenizer | None:
    """The tokenizer that `data.tokenizer` names, or None where one must be trained on the corpus."""
    if name in TRAINED_KINDS:
        return ByteTokenizer() if name == "byte" else None
    path = Path(name).expanduser()
    if (path / INFO_FILE).is_file():
        return load_tokenizer(path)
    if not path.is_file():
        raise InputError(f"The tokenizer {name!r} is neither a file nor a kind. {suggest(name, TRAINED_KINDS)}")
    return _from_file(SentencePieceTokenizer, path)


def _from_file(kind: Any, path: Path) -> Tokenizer:
    try:
        return kind(path.read_bytes())
    except (RuntimeError, ValueError):
        raise InputError(f"{path} is not a {kind.kind} tokenizer. Check the path, or use bpe.") from None
