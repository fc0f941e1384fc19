"""Atomic files, and strict JSON that carries a format version."""

import hashlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from normlab.common.errors import InputError, NewerFormat

Json = dict[str, Any]


def cache_folder() -> Path:
    if os.environ.get("NORMLAB_CACHE"):
        return Path(os.environ["NORMLAB_CACHE"]).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "normlab"


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A reader, or a restart after a kill, finds the old file or the new one, never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            yield file
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    with atomic_file(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def sync(path: Path) -> None:
    """Force a file's content, or a folder's entries, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def strict(value: Any) -> Any:
    """`value` with None for each NaN and infinity, which JSON cannot spell."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return value


def write_json(path: Path, content: Mapping[str, Any], version: int) -> None:
    write_atomically(path, json.dumps(strict({"format_version": version, **content}), indent=1) + "\n")


def read_json(path: Path, newest: int) -> Json:
    """One of normlab's own files, in any format version up to `newest`."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise InputError(f"{path} is missing. Restore it from a copy of the folder.") from None
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Restore it from a copy of the folder.") from None
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} has no format_version, so normlab did not write it. Check the path.")
    if version > newest:
        raise NewerFormat(
            f"{path} has format version {version}, and this normlab reads up to {newest}. Upgrade normlab."
        )
    return content
