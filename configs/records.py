"""Typed records that also answer `record["key"]`, as the JSON that they stand for does."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from normlab.configs.storage import Json


class Record(Mapping[str, Any]):
    """A base for dataclasses. Its keys are the fields' names."""

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys():
            raise KeyError(key)
        return getattr(self, key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys())

    def __len__(self) -> int:
        return len(self._keys())

    def __or__(self, other: Mapping[str, Any]) -> Json:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Any]) -> Json:
        return {**other, **self}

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
