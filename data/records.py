"""What every reader of records does alike: find the text field, and deal with a broken record."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

from normlab.configs.errors import InputError
from normlab.configs.schema import DataConfig
from normlab.data.files import SourceFile

MAX_RECORD_CHARS = 100_000_000
FIELD_FLAG = "--text-field (data.text_field in a config)"
SKIP_ADVICE = "Mend it, or skip such records with --skip-broken (data.skip_broken in a config)."


@dataclass
class Tally:
    skipped_records: int = 0
    first_skipped: str | None = None
    empty_records: int = 0


@dataclass
class Reading:
    """One pass over a file."""

    file: SourceFile
    config: DataConfig
    tally: Tally = field(default_factory=Tally)

    def broken(self, where: str, problem: str) -> None:
        message = f"{self.file}, {where}: {problem}."
        if not self.config.skip_broken:
            raise InputError(f"{message} {SKIP_ADVICE}")
        self.tally.skipped_records += 1
        self.tally.first_skipped = self.tally.first_skipped or message

    def too_long(self, where: str) -> InputError:
        return InputError(
            f"{self.file}, {where}: the record is past the limit of {MAX_RECORD_CHARS:,} characters. "
            "Split it, or save it as a text file, which has no limit."
        )

    def lines(self, file: IO[str]) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
            if len(line) > MAX_RECORD_CHARS:
                raise self.too_long(f"line {number}")
            yield line

    def text(self, value: Any, name: str | None, where: str) -> Iterator[str]:
        """The record's text, or nothing."""
        if not isinstance(value, str):
            self.broken(where, f"{name!r} holds no text")
        elif len(value) > MAX_RECORD_CHARS:
            raise self.too_long(where)
        elif not value:
            self.tally.empty_records += 1
        elif value.isascii() or _is_unicode(value):
            yield value
        else:
            self.broken(where, "the text has half of a surrogate pair")

    def candidates(self, names: Sequence[str]) -> list[str]:
        """The fields that may hold the text."""
        wanted = [self.config.text_field] if self.config.text_field else ["text", "content"]
        exact = [name for name in names if name == wanted[0]]
        return exact or [name for name in names if name.strip().lower() in map(str.lower, wanted)]

    def text_field(self, names: Sequence[str]) -> str:
        candidates = self.candidates(names)
        if len(candidates) == 1:
            return candidates[0]
        shown = ", ".join(repr(name[:40]) for name in (candidates or names)[:12])
        missing = f" has no field {self.config.text_field!r}" if self.config.text_field and not candidates else ""
        raise InputError(f"{self.file}{missing}: which of {shown} holds the text? Name it with {FIELD_FLAG}.")


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeError:
        return False
    return True
