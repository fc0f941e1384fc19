"""The rule for every folder that a command writes: normlab deletes or overwrites only what it wrote.

A folder keeps a list of those files. One without the list is known by its versioned JSON, and by its files' names.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from normlab.common.errors import InputError
from normlab.common.storage import Json, write_atomically, write_json

LIST_FILE = ".normlab-files.json"
LIST_VERSION = 1


@dataclass(frozen=True)
class Contents:
    """What one command writes into its folder."""

    record: str  # its versioned JSON file
    others: tuple[str, ...] = ()  # globs for its other files


@dataclass(frozen=True)
class OutputFolder:
    path: Path
    contents: Contents

    def check(self) -> None:
        """Refuses a folder in which someone else's file is in the way. Call it before long work; it writes nothing."""
        self._refuse(self._present() - self.own_files())

    def own_files(self) -> set[str]:
        """By their paths from the folder. Some may not exist yet."""
        listed = set(_versioned_json(self.path / LIST_FILE).get("files", ()))
        record = self.contents.record
        if record not in listed and _versioned_json(self.path / record):
            return listed | self._present()
        return listed

    def claim(self, *names: str) -> None:
        """Lists files as ours before they are written, so that a kill cannot leave one unlisted."""
        own = self.own_files()
        self._refuse({name for name in names if name not in own and _exists(self.path / name)})
        for name in names:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        self._list(own | set(names))

    def write(self, name: str, content: str | bytes) -> None:
        self.claim(name)
        write_atomically(self.path / name, content)

    def write_record(self, content: Json, version: int) -> None:
        self.claim(self.contents.record)
        write_json(self.path / self.contents.record, content, version)

    def remove(self, pattern: str, keep: Collection[str] = ()) -> None:
        """Deletes those of the files that match the glob which are ours."""
        own = self.own_files()
        doomed = (self._matching(pattern) & own) - set(keep)
        for name in doomed:
            (self.path / name).unlink()
        if doomed:
            self._list(own - doomed)

    def _present(self) -> set[str]:
        patterns = (self.contents.record, *self.contents.others)
        return {name for pattern in patterns for name in self._matching(pattern)}

    def _matching(self, pattern: str) -> set[str]:
        return {path.relative_to(self.path).as_posix() for path in self.path.glob(pattern)}

    def _list(self, names: set[str]) -> None:
        if names != set(_versioned_json(self.path / LIST_FILE).get("files", ())):
            write_json(self.path / LIST_FILE, {"files": sorted(names)}, LIST_VERSION)

    def _refuse(self, foreign: set[str]) -> None:
        if foreign:
            raise InputError(
                f"normlab did not write {self.path / min(foreign)}, and would overwrite it. "
                "Move it, or choose another folder."
            )


def _exists(path: Path) -> bool:
    return path.exists() or path.is_symlink()


def _versioned_json(path: Path) -> Json:
    """Empty unless normlab wrote the file."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) and isinstance(content.get("format_version"), int) else {}
