"""The cache of prepared sources, in which a folder is named by its recipe."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress

from filelock import FileLock

from normlab.common.storage import cache_folder
from normlab.data import shards
from normlab.data.prepare import Source, prepare, train_tokenizer
from normlab.data.shards import Prepared
from normlab.data.tokenizer import Tokenizer
from normlab.data.tokenizer_files import INFO_FILE, load_tokenizer

CURRENT_MARK = ".read-alike-in-version-2"  # in an entry of reading version 1; saves comparing the two at each start


class NotCached(Exception):
    """What was only looked for has not been prepared."""


def find_source(source: Source, given: Tokenizer | None) -> Prepared:
    folder = cache_folder() / source.recipe(given)
    if not (folder / shards.META_FILE).is_file():
        raise NotCached
    return prepare(source, given, folder)


def open_source(source: Source, given: Tokenizer | None) -> Prepared:
    folder = cache_folder() / source.recipe(given)
    if (folder / shards.META_FILE).is_file():
        return prepare(source, given, folder)
    if earlier := source.in_version_1():
        earlier_folder = cache_folder() / earlier.recipe(given)
        if (earlier_folder / shards.META_FILE).is_file() and is_current(earlier, Prepared(earlier_folder)):
            return prepare(source, given, earlier_folder)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):  # other ranks and jobs wait here, and then find the work done
        return prepare(source, given, folder)


def is_current(source: Source, prepared: Prepared) -> bool:
    """Whether an entry of reading version 1 has the tokens that its source gives today."""
    mark = prepared.folder / CURRENT_MARK
    if mark.exists():
        return True
    if not source.is_read_alike_today(prepared.meta["documents"]):
        return False
    with suppress(OSError):  # a shared cache may be read-only
        mark.touch()
    return True


def shared_tokenizer(sources: Sequence[Source], may_train: bool = True) -> Tokenizer:
    recipes = "".join(source.recipe(None) for source in sources)
    folder = cache_folder() / f"tokenizer-{hashlib.sha256(recipes.encode()).hexdigest()[:20]}"
    if not (folder / INFO_FILE).is_file():
        if not may_train:
            raise NotCached
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            if not (folder / INFO_FILE).is_file():
                train_tokenizer(sources).save(folder)
    return load_tokenizer(folder)
