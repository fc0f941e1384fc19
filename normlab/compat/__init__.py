"""Keeps programs that were written against a release working. Only `normlab/__init__.py` imports this package.

forwards.py says where each released module and name is today. The other modules adapt what was replaced.
"""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from normlab.compat.forwards import MOVED_MODULES, MOVED_NAMES, MOVED_PACKAGES


def install() -> None:
    """The finder answers for the modules in the table, and for no others."""
    if ForwardFinder not in sys.meta_path:
        sys.meta_path.insert(0, ForwardFinder)


class ForwardFinder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name in MOVED_PACKAGES:
            return ModuleSpec(name, None, is_package=True)
        if name in MOVED_MODULES:
            return ModuleSpec(name, _StandInLoader())  # type: ignore[arg-type]
        if name in MOVED_NAMES and (spec := PathFinder.find_spec(name, path)):
            spec.loader = _ForwardingLoader(name, str(spec.origin))
            return spec
        return None


def _locate(module: str, name: str) -> tuple[ModuleType, str]:
    if target := MOVED_NAMES.get(module, {}).get(name):
        new_module, _, new_name = target.partition(":")
        return import_module(new_module), new_name or name
    if module in MOVED_MODULES and not name.startswith("__"):
        return import_module(MOVED_MODULES[module]), name
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _look_up(module: str, name: str) -> Any:
    return getattr(*_locate(module, name))


class _StandIn(ModuleType):
    """For a module that has moved."""

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            names = {*vars(import_module(MOVED_MODULES[self.__name__])), *MOVED_NAMES.get(self.__name__, ())}
            return sorted(each for each in names if not each.startswith("_"))
        return _look_up(self.__name__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__"):
            super().__setattr__(name, value)
        else:
            setattr(*_locate(self.__name__, name), value)

    def __dir__(self) -> list[str]:
        return self.__all__


class _StandInLoader:
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


class _ForwardingLoader(SourceFileLoader):
    """For a module that is still there, and that some names have left."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = partial(_look_up, module.__name__)
