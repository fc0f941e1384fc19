"""Which files a `data.source` names."""

import glob
import logging
import os
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from normlab.configs.errors import InputError
from normlab.configs.schema import DataConfig
from normlab.data import hub, shards
from normlab.data.files import HUB_PREFIX, SourceFile, format_of
from normlab.data.readers import READERS

log = logging.getLogger(__name__)

_NOT_LIBRARY = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"}
_NOT_CORPUS = ("readme", "license", "licence")
_METADATA = ("dataset_info.json", "dataset_infos.json", "meta.json", "metadata.json", "config.json")


def find_files(sources: Sequence[str], config: DataConfig) -> list[SourceFile]:
    """Each file once, in an order that does not depend on the file system."""
    return list(dict.fromkeys(file for source in sources for file in _expand(source, config)))


def _expand(source: str, config: DataConfig) -> list[SourceFile]:
    if source.startswith(HUB_PREFIX):
        return hub.hub_files(source, config)
    path = Path(source).expanduser()
    if path.is_dir() and source != "builtin":
        if (saved := hub.saved_dataset_files(path, config)) is not None:
            return saved
        if config.subset or config.split:
            return hub.dataset_files(str(path.absolute()), config)
    if config.subset or config.split or config.revision:
        log.warning(f"{source} is no dataset, so data.subset, data.split and data.revision do not apply to it.")
    return [SourceFile.local(each) for each in _paths(source, path)]


def _paths(source: str, path: Path) -> list[Path]:
    if source == "builtin":
        return [each for each in _walk(Path(sysconfig.get_path("stdlib")), _NOT_LIBRARY) if each.suffix == ".py"]
    if path.is_file():
        return [path]
    if path.is_dir():
        return _folder(path)
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 - Path.glob takes no absolute pattern
    files = [file for match in matches for file in (_folder(match) if match.is_dir() else [match])]
    if not files:
        place = "" if path.is_absolute() else f" in {Path.cwd()}"
        raise InputError(f"No file matches the source {source}{place}. Check the path, or use `builtin`.")
    return files


def _walk(folder: Path, skipped_folders: set[str]) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        visible = (name for name in folders if name not in skipped_folders and not name.startswith("."))
        folders[:] = [name for name in visible if not shards.is_ours(Path(parent, name))]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(files)


def _folder(folder: Path) -> list[Path]:
    files: list[Path] = []
    others: list[Path] = []
    for path in _walk(folder, {"__MACOSX"}):
        is_about_the_corpus = path.name.split(".")[0].lower() in _NOT_CORPUS or path.name in _METADATA
        (files if format_of(path) in READERS and not is_about_the_corpus else others).append(path)
    if not files:
        raise InputError(
            f"{folder} holds no {', '.join(READERS)} file. To read other files as text, name them: '{folder}/**/*.py'."
        )
    if others:
        log.warning(f"Left out {len(others)} file(s) in {folder}, such as {others[0].name}. Name them to read them.")
    return files
