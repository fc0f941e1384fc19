"""Ends a rank that makes no progress. A stuck kernel or exchange cannot be interrupted, so it exits on the spot."""

import os
import socket
import threading
from collections.abc import Callable
from typing import Self

from normlab.util.console import say
from normlab.util.errors import EXIT_BAD_INPUT

TIME_TO_SPEAK_S = 3  # a launcher ends all ranks once one has exited, so the first two get a head start


class Watchdog:
    def __init__(self, rank: int, minutes: float, record: Callable[[str], None]) -> None:
        """`record` gets the failure's message, just before the rank exits."""
        self.rank = rank
        self.minutes = minutes
        self.record = record
        self.doing = "waiting for the other ranks to start"
        self._timer: threading.Timer | None = None

    def feed(self, doing: str | None = None) -> None:
        """Notes progress, and what comes next if that is something new."""
        self.doing = doing or self.doing
        self._cancel()
        self._timer = threading.Timer(60 * self.minutes + TIME_TO_SPEAK_S * min(self.rank, 2), self._give_up)
        self._timer.daemon = True
        self._timer.start()

    def _give_up(self) -> None:
        message = (
            f"Rank {self.rank} on {socket.gethostname()} made no progress for {self.minutes:g} minutes while "
            f"{self.doing}. Check that every rank is alive and that the nodes reach each other: name their network in "
            "NCCL_SOCKET_IFNAME, and see NCCL_DEBUG=INFO. If it was only slow, raise train.timeout_minutes."
        )
        try:
            say(f"error: {message}")
            self.record(message)
        finally:
            os._exit(EXIT_BAD_INPUT)

    def _cancel(self) -> None:
        if self._timer:
            self._timer.cancel()

    def __enter__(self) -> Self:
        self.feed()
        return self

    def __exit__(self, *_: object) -> None:
        self._cancel()
