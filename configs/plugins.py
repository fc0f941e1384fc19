"""Executing plug-in files, and keeping copies of them. Nothing else in normlab executes one."""

import hashlib
import importlib.util
import linecache
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

from normlab.common.errors import PLUGIN_MARK, InputError, plugin_failure
from normlab.common.storage import cache_folder, write_atomically
from normlab.configs.registry import LOADED, MEASURES, Plugin

FOLDER = "plugins"  # in a run or an export
MAX_BYTES = 1 << 20

_BY_ENTRY: dict[str, Plugin] = {}  # what each entry of `plugins:` stood for when it was last read


def is_module_name(entry: str) -> bool:
    return not entry.endswith(".py") and all(part.isidentifier() for part in entry.split("."))


def located(entry: str, folder: Path = Path()) -> str:
    """A file's absolute path, beside the config in `folder` or else in the working folder; or a module's name."""
    if is_module_name(entry):
        return entry
    path = Path(os.path.expanduser(entry))  # noqa: PTH111 - Path's raises on an unknown user
    copy = folder / FOLDER / path.name
    is_run = (folder / "summary.json").is_file()  # whose config.yaml stands for the code that trained it
    candidates = [copy, folder / path] if is_run else [folder / path]
    found = next((each for each in candidates if os.path.isfile(each)), path)  # noqa: PTH113 - nor on a long name
    return os.path.abspath(found)  # noqa: PTH100 - a link keeps its name


def load(entry: str) -> Plugin:
    """An entry of `plugins:`. The same content is executed once in a process."""
    if is_module_name(entry):
        path = _module_path(entry)
        file_name = f"{entry}.__init__.py" if path.name == "__init__.py" else f"{entry}.py"
    else:
        path = Path(entry)
        file_name = path.name
    if path.suffix != ".py" or not os.path.isfile(path):  # noqa: PTH113
        raise InputError(f"plugins: {entry[:200]} is no Python file. Give a .py file's path, or a module's name.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over 1 MiB, the limit for a plug-in.")
    plugin = _BY_ENTRY[entry] = _execute(path.read_bytes(), file_name, path)
    _keep_in_cache(plugin)
    return plugin


def load_source(source: str, file_name: str) -> Plugin:
    """Code that has no file of its own."""
    plugin = _execute(source.encode(), file_name, _cache_of(_digest(source.encode())) / file_name)
    _keep_in_cache(plugin)
    return plugin


def already_loaded(entry: str) -> Plugin | None:
    return _BY_ENTRY.get(entry)


def load_copy(folder: Path, sha256: str) -> Plugin | None:
    """The file in the folder that has this digest, if one has."""
    for path in sorted(folder.glob("*.py")):
        source = path.read_bytes()
        if _digest(source) == sha256:
            plugin = _execute(source, path.name, path)
            _keep_in_cache(plugin)
            return plugin
    return None


def load_for_run(entries: Iterable[str], digests: Iterable[str], run: Path) -> list[Plugin]:
    """The plug-ins of a launched config, in a process that may not be the one that read it.

    The versions that the config names come from their copies, so that an edit during a sweep changes none of its runs.
    """
    needed = [
        LOADED.get(sha256) or load_copy(run / FOLDER, sha256) or load_copy(_cache_of(sha256), sha256)
        for sha256 in digests
    ]
    by_name = {plugin.file_name: plugin for plugin in needed if plugin}
    for entry in entries:
        if Path(entry).name not in by_name and f"{entry}.py" not in by_name:
            plugin = already_loaded(entry) or load(entry)
            by_name.setdefault(plugin.file_name, plugin)
    return list(by_name.values())


@contextmanager
def measuring_with(plugins: Iterable[Plugin]) -> Iterator[None]:
    """The monitor takes these plug-ins' measures too."""
    before = dict(MEASURES)
    for plugin in plugins:
        MEASURES.update({name: part for (kind, name), part in plugin.parts.items() if kind == "measure"})
    try:
        yield
    finally:
        MEASURES.clear()
        MEASURES.update(before)


def _execute(source: bytes, file_name: str, path: Path) -> Plugin:
    source = source.replace(b"\r\n", b"\n")
    sha256 = _digest(source)
    if sha256 in LOADED:
        return LOADED[sha256]
    plugin = Plugin(file_name, source, sha256)
    package = file_name.removesuffix(".py").rpartition(".")[0]
    module = ModuleType(f"normlab_plugin_{sha256[:16]}")
    vars(module).update({"__file__": str(path), "__package__": package, PLUGIN_MARK: plugin})
    sys.modules[module.__name__] = module  # dataclasses and torch.compile look a class's module up
    linecache.checkcache(str(path))
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[module.__name__]
        line = f", line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
        unreadable = f"{path}{line}: {getattr(error, 'msg', error)}. Mend the plug-in."
        raise InputError(plugin_failure(error) or unreadable) from error
    LOADED[sha256] = plugin
    return plugin


def _digest(source: bytes) -> str:
    """The same after git has changed the line ends."""
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()


def _module_path(name: str) -> Path:
    """As Python would import it, or else from the working folder, which an installed command does not search."""
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(name)
        if spec and spec.origin:
            return Path(spec.origin)
    return Path(*name.split(".")).with_suffix(".py").absolute()


def _cache_of(sha256: str) -> Path:
    assert re.fullmatch(r"[0-9a-f]{64}", sha256)
    return cache_folder() / FOLDER / sha256


def _keep_in_cache(plugin: Plugin) -> None:
    path = _cache_of(plugin.sha256) / plugin.file_name
    with suppress(OSError):  # without the copy, a sweep's runs read the file itself
        if not path.is_file():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, plugin.source)
