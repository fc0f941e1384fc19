"""Which files a `data.source` names."""

import glob
import logging
import os
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from normlab.configs.errors import InputError
from normlab.data.readers import READERS, format_of

log = logging.getLogger(__name__)

_NOT_LIBRARY = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"}
_NOT_CORPUS = ("readme", "license", "licence")


def find_files(sources: Sequence[str]) -> list[Path]:
    """Each file once, in an order that does not depend on the file system."""
    return list(dict.fromkeys(path.absolute() for source in sources for path in _expand(source)))


def _expand(source: str) -> list[Path]:
    if source == "builtin":
        return _standard_library()
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        return _folder(path)
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 - Path.glob takes no absolute pattern
    files = [file for match in matches for file in (_folder(match) if match.is_dir() else [match])]
    if not files:
        place = "" if path.is_absolute() else f" in {Path.cwd()}"
        raise InputError(f"No file matches the source {source}{place}. Check data.source, or use `builtin`.")
    return files


def _walk(folder: Path, skipped_folders: set[str]) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if name not in skipped_folders and not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(files)


def _standard_library() -> list[Path]:
    return [path for path in _walk(Path(sysconfig.get_path("stdlib")), _NOT_LIBRARY) if path.suffix == ".py"]


def _folder(folder: Path) -> list[Path]:
    files: list[Path] = []
    others: list[Path] = []
    for path in _walk(folder, {"__MACOSX"}):
        is_corpus = format_of(path) in READERS and path.name.split(".")[0].lower() not in _NOT_CORPUS
        (files if is_corpus else others).append(path)
    if not files:
        raise InputError(
            f"{folder} holds no {', '.join(READERS)} file. To read other files as text, name them: '{folder}/**/*.py'."
        )
    if others:
        log.warning(f"Left out {len(others)} file(s) in {folder}, such as {others[0].name}. Name them to read them.")
    return files
