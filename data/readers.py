"""The documents in a file, by its format."""

import glob
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from normlab.configs.errors import InputError
from normlab.configs.schema import DataConfig
from normlab.data.textfile import COMPRESSED_SUFFIXES, open_text

PIECE_CHARS = 1 << 14
FIELD_FLAG = "--text-field (data.text_field in a config)"
_TEXT_FIELDS = ("text", "content")


@dataclass(frozen=True)
class TextFile:
    """A document that may be too large to hold."""

    path: Path
    encoding: str | None


Document = str | TextFile


def pieces(document: Document) -> Iterator[str]:
    """A document in short pieces, cut between a word and a space, where no token of ours reaches across."""
    rest = ""
    for block in _blocks(document):
        rest += block
        while len(rest) > PIECE_CHARS:
            cut = len(rest[: max(rest.rfind(" ", 0, PIECE_CHARS), 0)].rstrip(" ")) or PIECE_CHARS
            yield rest[:cut]
            rest = rest[cut:]
    if rest:
        yield rest


def _blocks(document: Document) -> Iterator[str]:
    if isinstance(document, str):
        yield from (document[start : start + PIECE_CHARS] for start in range(0, len(document), PIECE_CHARS))
    else:
        with open_text(document.path, document.encoding) as file:
            yield from iter(lambda: file.read(PIECE_CHARS), "")


def format_of(path: Path) -> str:
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path
    return name.suffix.lower()


def read_documents(path: Path, config: DataConfig) -> Iterator[Document]:
    return READERS.get(format_of(path), _read_text)(path, config)


def _read_text(path: Path, config: DataConfig) -> Iterator[Document]:
    yield TextFile(path, config.encoding)


def _read_json_lines(path: Path, config: DataConfig) -> Iterator[Document]:
    # Not through `datasets`, whose JSON reader rewrites text that looks like a date.
    field = None
    with open_text(path, config.encoding) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except ValueError as error:
                raise InputError(f"{path}, line {number}: not JSON ({error}). Mend or remove the line.") from None
            if not isinstance(record, dict):
                raise InputError(f"{path}, line {number}: not a JSON object. Mend or remove the line.")
            field = field or text_field(list(record), path, config)
            yield _text_of(record.get(field), field, f"{path}, line {number}")


def _read_parquet(path: Path, config: DataConfig) -> Iterator[Document]:
    import datasets

    rows = datasets.IterableDataset.from_parquet(glob.escape(str(path)))
    field = text_field(rows.column_names, path, config)
    for number, row in enumerate(rows.select_columns(field), 1):
        yield _text_of(row[field], field, f"{path}, row {number}")


def _text_of(value: Any, field: str, where: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{where}: {field!r} holds no text. Mend or remove the record.")
    return value


def text_field(names: Sequence[str], path: Path, config: DataConfig) -> str:
    wanted = [config.text_field] if config.text_field else _TEXT_FIELDS
    candidates = [name for name in names if name.strip().lower() in (word.lower() for word in wanted)]
    if wanted[0] in names:
        return wanted[0]
    if len(candidates) == 1:
        return candidates[0]
    raise InputError(f"{path}: which of {', '.join(map(repr, names))} holds the text? Name it with {FIELD_FLAG}.")


READERS: dict[str, Callable[[Path, DataConfig], Iterator[Document]]] = {
    ".txt": _read_text,
    ".text": _read_text,
    ".md": _read_text,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".parquet": _read_parquet,
}
