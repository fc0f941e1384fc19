"""A run's one TensorBoard event file.

TensorBoard's own writer computes its checksums in Python, which would take a minute to mirror a long run again.
"""

import logging
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary

from normlab.common.ownership import OutputFolder

log = logging.getLogger(__name__)

FLUSH_EVERY_S = 10
_OWN_TAGS = (b"train/step_s", b"model.mix_fraction")  # in no other tool's files


class EventFile:
    """Replaces the run's earlier event files, and leaves those of other tools. If writing fails, it warns and stops."""

    def __init__(self, output: OutputFolder, subfolder: str) -> None:
        self.path = output.path / subfolder / f"events.out.tfevents.{time.time_ns()}.normlab"
        self._file: BinaryIO | None = None
        self._flushed = time.monotonic()
        with self._giving_up_on_errors():
            output.remove(f"{subfolder}/*.normlab")
            for path in self.path.parent.glob("events.out.tfevents.*"):
                if _is_an_unlisted_one_of_ours(path):
                    path.unlink()
            output.claim(f"{subfolder}/{self.path.name}")
            self._file = self.path.open("wb")
        self._write(Event(file_version="brain.Event:2"))
        # A TensorBoard that is running already forgets the steps that it has.
        self._write(Event(session_log=SessionLog(status=SessionLog.START)))

    def add(self, summary: Summary, step: int = 0) -> None:
        self._write(Event(summary=summary, step=step))
        if time.monotonic() - self._flushed > FLUSH_EVERY_S:
            self.flush()

    def flush(self) -> None:
        self._flushed = time.monotonic()
        if self._file:
            with self._giving_up_on_errors():
                self._file.flush()

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with suppress(OSError):
                file.close()

    def _write(self, event: Event) -> None:
        if self._file:
            event.wall_time = time.time()
            body = event.SerializeToString()
            length = struct.pack("<Q", len(body))
            with self._giving_up_on_errors():
                self._file.write(length + _checksum(length) + body + _checksum(body))

    @contextmanager
    def _giving_up_on_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            log.warning(
                f"TensorBoard gets no more of this run ({self.path.parent}: {error.strerror}) until it resumes."
            )
            self.close()


def _checksum(data: bytes) -> bytes:
    """TFRecord's masked CRC-32C."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _is_an_unlisted_one_of_ours(path: Path) -> bool:
    """In a run folder without a list of its files, they are known by their tags."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(1 << 16)
    return any(tag in head for tag in _OWN_TAGS)
