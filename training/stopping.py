"""Reasons from outside to save and stop: a signal, the wall clock, or a launcher that is gone."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from normlab.common.command import say
from normlab.common.errors import EXIT_RESUMABLE

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
GRACE_S = 600  # for a step and a save, once the launcher is gone; a rank that hangs on a dead one needs ending
_LAUNCHERS = {"deepspeed", "ds", "deepspeed.launcher.launch", "torchrun", "torch.distributed.run"}


class StopRequest:
    """One rank's wish to stop. It travels in the step's exchange, so that all ranks stop at the same step."""

    def __init__(self, max_minutes: float | None = None) -> None:
        self._deadline = time.monotonic() + 60 * max_minutes if max_minutes else math.inf
        self.signal: int | None = None  # the first that asked

    def is_due(self) -> bool:
        return time.monotonic() >= self._deadline

    @contextmanager
    def listening(self) -> Iterator[None]:
        """A second signal changes nothing: launchers pass on one that the ranks have had already."""

        def ask(number: int, _: object) -> None:
            self.signal = self.signal or number
            self._deadline = -math.inf

        if not _can_handle_signals():
            yield
            return
        earlier = {number: signal.signal(number, ask) for number in SIGNALS}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_IGN if self.is_due() and _launchers() else handler)


@contextmanager
def leaving_on_time_warning(speaks: bool) -> Iterator[None]:
    """Slurm's USR1 ends a job that is not training yet as resumable, since it has nothing to save.

    It exits on the spot: an exception could be taken for a failure of the import or download that it interrupts.
    """

    def leave(*_: object) -> None:
        if speaks:
            with suppress(OSError):
                os.write(2, b"Stopped by SIGUSR1. The same command goes on.\n")
        os._exit(EXIT_RESUMABLE)

    if not _can_handle_signals():
        yield
        return
    earlier = signal.signal(signal.SIGUSR1, leave)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGUSR1) is leave:
            signal.signal(signal.SIGUSR1, earlier)


def _can_handle_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


def end_with_the_launcher(speaks: bool) -> None:
    """The outer `deepspeed` process passes on no signal, and no launcher can pass on a SIGKILL."""

    def watch() -> None:
        while all(map(_is_alive, launchers)):
            time.sleep(0.5)
        if speaks:
            say("The launcher has ended, so this run stops too. The same command resumes it.")
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(GRACE_S)
        os.kill(os.getpid(), signal.SIGKILL)

    if launchers := _launchers():
        threading.Thread(target=watch, daemon=True).start()


def _launchers() -> list[psutil.Process]:
    """Not any parent: a shell may well end before a job that it put in the background."""
    found = []
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if not _LAUNCHERS & {Path(word).name for word in parent.cmdline()[:4]}:
                break
            found.append(parent)
    return found


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
