"""Arrow and Parquet tables with a column of token ids. The rows are joined as they are, without their padding."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from normlab.common.errors import InputError
from normlab.configs.schema import DataConfig
from normlab.data.files import SourceFile, format_of
from normlab.data.formats.records import FIELD_FLAG, IDS_FIELD, Reading
from normlab.data.spans import Span

log = logging.getLogger(__name__)

SUFFIXES = (".parquet", ".arrow", ".feather")
MASK_FIELD = "attention_mask"
ROWS_AT_ONCE = 256


def holds_tokens(path: Path, config: DataConfig) -> bool:
    """A table that also has text is read as text, unless `data.text_field` names the ids."""
    import pyarrow

    try:
        schema = _schema(path)
        names = schema.names
    except (pyarrow.ArrowException, OSError, ValueError):
        return False  # the text reader reports it
    field = config.text_field or IDS_FIELD
    if names.count(field) != 1 or not _is_ids(schema.field(field).type):
        return False
    if not config.text_field and Reading(SourceFile.local(path), config).candidates(names):
        log.info(f"Reading the text of {path.name}. For its tokens, name {IDS_FIELD} with {FIELD_FLAG}.")
        return False
    return True


def read_table(path: Path, config: DataConfig) -> Iterator[Span | np.ndarray]:
    import pyarrow

    field = config.text_field or IDS_FIELD
    try:
        mapped = pyarrow.memory_map(str(path)).read_buffer()
        for batch in _batches(path, mapped, field):
            batch.validate(full=True)
            ids = _values(batch[field], path)
            if MASK_FIELD in batch.schema.names:
                ids = _without_padding(ids, _values(batch[MASK_FIELD], path), path)
            offset = ids.ctypes.data - mapped.address
            is_in_the_file = 0 <= offset < mapped.size  # Arrow's own bytes, unless they are compressed
            yield Span(path, ids.dtype, offset, len(ids)) if is_in_the_file else ids
    except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
        raise InputError(f"{path} is cut short or damaged ({str(error)[:200]}). Fetch it again.") from None


def _is_ids(kind: Any) -> bool:
    from pyarrow import types

    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    return is_list and types.is_integer(kind.value_type)


def _schema(path: Path) -> Any:
    import pyarrow
    from pyarrow import parquet

    if format_of(path) == ".parquet":
        return parquet.read_schema(path)
    return _arrow_reader(pyarrow.memory_map(str(path)).read_buffer()).schema


def _arrow_reader(mapped: Any) -> Any:
    """`datasets` writes Arrow's stream format, and Feather its file format."""
    from pyarrow import ipc

    return ipc.open_file(mapped) if mapped[:6].to_pybytes() == b"ARROW1" else ipc.open_stream(mapped)


def _batches(path: Path, mapped: Any, field: str) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    if format_of(path) == ".parquet":
        table = parquet.ParquetFile(path)
        columns = [name for name in (field, MASK_FIELD) if name in table.schema_arrow.names]
        return table.iter_batches(ROWS_AT_ONCE, columns=columns)
    reader = _arrow_reader(mapped)
    if isinstance(reader, ipc.RecordBatchFileReader):
        return map(reader.get_batch, range(reader.num_record_batches))
    return iter(reader)


def _values(column: Any, path: Path) -> np.ndarray:
    values = column.flatten() if hasattr(column, "flatten") else column
    if column.null_count or values.null_count:
        raise InputError(f"{path} has null in place of tokens. Filter those rows out, and save it again.")
    return values.to_numpy(zero_copy_only=False)


def _without_padding(ids: np.ndarray, mask: np.ndarray, path: Path) -> np.ndarray:
    if len(mask) != len(ids):
        raise InputError(f"{path}: {MASK_FIELD} is not as long as the ids. Remove that column.")
    return ids if mask.all() else ids[mask != 0]
