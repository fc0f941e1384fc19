"""Typed records that also answer `record["key"]`, as the JSON that they stand for does."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from normlab.common.storage import Json


class Record(dict[str, Any]):
    """A base for frozen dataclasses. It is also the dict of its fields."""

    def __post_init__(self) -> None:
        self.update({key: getattr(self, key) for key in self._keys()})

    def as_json(self) -> Json:
        """Plain dicts and lists all the way down."""
        return {key: _plain(value) for key, value in self.items()}

    def _keys(self) -> list[str]:
        return [field.name for field in dataclasses.fields(self)]  # type: ignore[arg-type]


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value
