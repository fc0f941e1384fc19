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

from normlab.configs.errors import InputError
from normlab.configs.storage import write_atomically, write_json

FORMAT_VERSION = 1
INFO_FILE = "normlab_tokenizer.json"
END_PIECE = "<|endoftext|>"
END_PIECES = (END_PIECE, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")  # what tokenizers call their end token
GPT2_END_ID = 50256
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

    def encode_pieces(self, texts: list[str], firsts: list[bool]) -> list[np.ndarray]:
        """The ids of pieces of documents. Only a document's first may be marked as a start."""
        pairs = zip(texts, firsts, self._encode_batch(texts), strict=True)
        return [ids if first or not self.marks_start else self._after_a_word(text) for text, first, ids in pairs]

    def _encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        return [self.encode_array(text) for text in texts]

    @cached_property
    def marks_start(self) -> bool:
        """As sentencepiece's defaults do, with a space."""
        return any(self._after_a_word(text).tolist() != self.encode(text) for text in (" a", "\n", "."))

    def _after_a_word(self, text: str) -> np.ndarray:
        word, ids = self.encode_array("0"), self.encode_array("0" + text)
        return ids[len(word) :] if np.array_equal(ids[: len(word)], word) else self.encode_array(text)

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
        # A model without an end token gets one more entry.
        self.end_id = self.processor.eos_id() if self.processor.eos_id() >= 0 else self.processor.vocab_size()
        self.vocab_size = max(self.processor.vocab_size(), self.end_id + 1)
        self._mark_ids = [self.processor.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()]

    @cached_property
    def proto(self) -> Any:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        return ModelProto.FromString(self.definition)

    @cached_property
    def keeps_space_mark(self) -> bool:
        """A literal U+2581 is spelled in bytes, unless the model has none, or rewrites characters anyway."""
        return self.proto.trainer_spec.byte_fallback and not self.proto.normalizer_spec.precompiled_charsmap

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
        if SPACE_MARK not in text or not self.keeps_space_mark:
            return self.processor.encode(text, return_type="numpy")
        # Left to sentencepiece, a literal U+2581 would come back as a space.
        first, *rest = text.split(SPACE_MARK)
        ids = self.encode(first)
        if not first and self.proto.normalizer_spec.add_dummy_prefix:
            ids = [self.processor.piece_to_id(SPACE_MARK)]
        for part in rest:
            ids += self._mark_ids + self.encode_pieces([part], [False])[0].tolist()
        return np.array(ids, np.int32)

    def _encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        # One call, which runs without Python's lock.
        encoded = self.processor.encode(texts, return_type="numpy", num_threads=1) if texts else []
        return [
            self.encode_array(text) if SPACE_MARK in text else ids for text, ids in zip(texts, encoded, strict=True)
        ]

    def decode(self, ids: Iterable[int]) -> str:
        return self.processor.decode([int(token) for token in ids if token != self.end_id])


class JsonTokenizer(Tokenizer):
    """A tokenizer.json of the `tokenizers` library."""

    kind, file_name = "tokenizer.json", "tokenizer.json"

    def __init__(self, definition: bytes) -> None:
        import tokenizers

        self.definition = definition
        self.backend = backend = tokenizers.Tokenizer.from_buffer(definition)
        backend.no_truncation()
        backend.no_padding()
        special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
        self.end_piece = next((piece for piece in END_PIECES if piece in special), END_PIECE)
        backend.add_special_tokens([self.end_piece] * (self.end_piece not in special))
        backend.encode_special_tokens = True  # a text that spells one stays text
        self.vocab_size, self.end_id = max(backend.get_vocab().values()) + 1, backend.token_to_id(self.end_piece)

    def encode_array(self, text: str) -> np.ndarray:
        return self._encode_batch([text])[0]

    def _encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        return [np.array(each.ids, np.uint32) for each in self.backend.encode_batch_fast(texts, False, False)]

    def decode(self, ids: Iterable[int]) -> str:
        return self.backend.decode([int(token) for token in ids if token != self.end_id], skip_special_tokens=False)


class IdTokenizer(Tokenizer):
    """For tokens whose tokenizer is not known: a text is the ids themselves, such as "464 3290"."""

    kind, file_name = "ids", "ids.json"

    def __init__(self, definition: bytes) -> None:
        self.definition, self.vocab_size = definition, json.loads(definition)["vocab_size"]
        self.end_id = GPT2_END_ID if self.vocab_size == GPT2_END_ID + 1 else None

    def encode_array(self, text: str) -> np.ndarray:
        if not all(word.isdecimal() and int(word) < self.vocab_size for word in text.split()):
            raise InputError(f"These tokens came with no tokenizer. Write ids below {self.vocab_size}, such as '1 2'.")
        return np.array([int(word) for word in text.split()], np.uint32)

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join(map(str, ids))
