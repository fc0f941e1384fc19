"""TensorBoard's event files.

TensorBoard's own loader computes each record's checksum in Python, which is too slow for a long run. So the records are
cut apart here, and its protocol buffers parse them.
"""

import logging
import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from normlab.common.errors import InputError
from normlab.data.files import SourceFile
from normlab.runs.logs.keys import choose_loss_key, may_be_loss
from normlab.runs.logs.series import Series

log = logging.getLogger(__name__)

# A record is its length, the length's checksum, the event, and the event's checksum.
_HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4
_MAX_RECORD_BYTES = 1 << 31
_CHUNK = 1 << 22
_NAMED_RECORDS = 2000  # these are parsed whatever they hold, for the tags that a message may list


def is_event_file(head: bytes) -> bool:
    return b"brain.Event:" in head[:64]


def read_events(paths: Sequence[Path], source: str, loss_key: str | None) -> Series:
    """`paths` are the files of one run, oldest first."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from tensorboard.compat.proto.event_pb2 import Event

    tags = set()
    steps: dict[str, list[int]] = defaultdict(list)
    values: dict[str, list[float]] = defaultdict(list)
    is_wanted = cache(lambda tag: may_be_loss(tag, loss_key))
    for path in paths:
        try:
            for record in _records(path, loss_key):
                event = Event.FromString(record)
                for value in event.summary.value[:]:  # a list is faster to walk
                    tag = value.tag
                    tags.add(tag)
                    if is_wanted(tag) and (number := value.simple_value or _scalar(value)) is not None:
                        steps[tag].append(event.step)
                        values[tag].append(number)
        except DecodeError:
            raise InputError(f"{path} is damaged. Copy it again, or move it away.") from None
    key = choose_loss_key({tag: len(numbers) for tag, numbers in values.items()}, loss_key, source, tags)
    return Series(key, np.array(steps[key]), np.array(values[key]))


def _scalar(value: Any) -> float | None:
    """PyTorch writes a plain number. TensorFlow, and PyTorch's `new_style`, write a tensor."""
    kind = value.WhichOneof("value")
    if kind == "simple_value":
        return value.simple_value
    if kind != "tensor" or value.tensor.tensor_shape.dim:
        return None
    if numbers := value.tensor.float_val or value.tensor.double_val:
        return numbers[0]
    from tensorboard.util.tensor_util import make_ndarray

    array = make_ndarray(value.tensor)
    return float(array) if array.dtype.kind == "f" else None


def _records(path: Path, loss_key: str | None) -> Iterator[bytes]:
    """Those that may hold a loss. Most hold other tags, and are not worth parsing."""
    hint = re.compile(re.escape(loss_key.encode()) if loss_key else rb"oss|OSS|ntropy|nll|NLL|alue")
    read_header = _HEADER.unpack_from
    count = 0
    data = b""
    with SourceFile.local(path).open_bytes() as file:
        while chunk := file.read(_CHUNK):
            data += chunk
            position = 0
            next_hint = -1
            last_header = len(data) - _HEADER.size
            while position <= last_header:
                length, _ = read_header(data, position)
                if length > _MAX_RECORD_BYTES:
                    raise InputError(f"{path} is damaged. Copy it again, or move it away.")
                start = position + _HEADER.size
                end = start + length
                if end + _CHECKSUM_BYTES > len(data):
                    break
                count += 1
                if next_hint < start:
                    match = hint.search(data, start)
                    next_hint = match.start() if match else len(data)
                if next_hint < end or count <= _NAMED_RECORDS:
                    yield data[start:end]
                position = end + _CHECKSUM_BYTES
            data = data[position:]
    if data:
        log.warning(f"The last record of {path} is cut short, and is left out.")
