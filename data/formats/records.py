"""What every reader of records does alike: find the text field, and deal with a broken record."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

from normlab.common.errors import InputError
from normlab.configs.schema import DataConfig
from normlab.data.files import SourceFile

MAX_RECORD_CHARS = 100_000_000
MAX_SKIPPED_CHARS = 400_000_000  # in CSV and in a JSON list, a record must be parsed to find its end
IDS_FIELD = "input_ids"
CHAT_FIELDS = ("messages", "conversations", "conversation")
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
            "Split it, or save it as a text file of its own, which has no limit without data.separator."
        )

    def skip_too_long(self, where: str) -> None:
        self.broken(where, f"the record is past the limit of {MAX_RECORD_CHARS:,} characters")

    @property
    def max_parsed_chars(self) -> int:
        return MAX_SKIPPED_CHARS if self.config.skip_broken else MAX_RECORD_CHARS

    def lines(self, file: IO[str], are_records: bool = False) -> Iterator[str]:
        """Where each line is a record, one that is too long can be skipped. An empty line takes its place."""
        limit = MAX_RECORD_CHARS if are_records else self.max_parsed_chars
        for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
            if len(line) <= limit:
                yield line
                continue
            if not are_records:
                raise self.too_long(f"line {number}")
            self.skip_too_long(f"line {number}")
            while line and not line.endswith("\n"):
                line = file.readline(1 << 20)
            yield "\n"

    def text(self, value: Any, name: str | None, where: str) -> Iterator[str]:
        """The record's text, or nothing."""
        if isinstance(value, list):
            self._refuse_turns_and_ids([name or ""])
        if not isinstance(value, str):
            self.broken(where, f"{name!r} holds no text")
        elif len(value) > MAX_RECORD_CHARS:
            self.skip_too_long(where)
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
        if not candidates and not self.config.text_field:
            self._refuse_turns_and_ids(names)
        shown = ", ".join(repr(name[:40]) for name in (candidates or names)[:12])
        missing = f" has no field {self.config.text_field!r}" if self.config.text_field and not candidates else ""
        raise InputError(f"{self.file}{missing}: which of {shown} holds the text? Name it with {FIELD_FLAG}.")

    def _refuse_turns_and_ids(self, names: Sequence[str]) -> None:
        if chat := next((name for name in names if name in CHAT_FIELDS), None):
            raise InputError(
                f"{self.file}: {chat!r} holds the turns of a chat, not text. Join each record's turns into a 'text' "
                f"field, as a tokenizer's apply_chat_template does, or name another field with {FIELD_FLAG}."
            )
        if IDS_FIELD in names:
            raise InputError(
                f"{self.file}: {IDS_FIELD!r} holds tokens, which are read from lists of integers in Arrow or Parquet "
                "files on this machine. Save them so, with save_to_disk or to_parquet, and name that folder."
            )


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeError:
        return False
    return True
