"""Runs packed onto the free cores or GPUs, each in processes of its own."""

import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from normlab.common.command import run_command
from normlab.common.cores import requested_threads, usable_cores
from normlab.common.errors import EXIT_DIVERGED, EXIT_RESUMABLE, InputError
from normlab.configs.schema import RunConfig
from normlab.runs.folder import RunFolder
from normlab.training.launch import Launch
from normlab.training.runner import run

LOG_FILE = "train.log"
SLOW_IMPORTS = ("deepspeed.runtime.zero.muon.muon_optimizer", "normlab.training.loop")  # ZeRO imports the first
MAX_CPU_RANKS = 256  # of one run, each a process on this machine
SAVE_TIME_S = 25  # what runs get to save in, once the sweep is stopped


@dataclass
class Attempt:
    config: RunConfig
    processes: list[Any]
    started: float
    status: int = 0  # of the first rank to fail; negative for a signal
    seconds: float = 0.0
    log_start: int = 0  # the bytes that earlier attempts left in the log


class Pool:
    def __init__(self, ranks: int, jobs: int | None = None) -> None:
        self.ranks = ranks
        self.gpus = _visible_gpus()
        if not self.gpus and ranks > MAX_CPU_RANKS:
            raise InputError(f"The study wants {ranks:,} ranks a run, and a CPU takes {MAX_CPU_RANKS}. Use --slurm.")
        if self.gpus and ranks > len(self.gpus):
            raise InputError(f"The study wants {ranks} ranks a run, and {len(self.gpus)} GPU(s) are visible.")
        self.slots = jobs or max((len(self.gpus) or usable_cores()) // ranks, 1)
        self._context = process_context()

    def run_all(self, configs: Sequence[RunConfig], study_size: int) -> Iterator[Attempt]:
        """Yields each run as it ends. Threads follow the whole study, so a resumed run keeps its rounding."""
        waiting = list(reversed(configs))
        threads = max(usable_cores() // (min(self.slots, study_size) * self.ranks), 1)
        threads = min(threads, requested_threads() or threads)
        running: dict[int, Attempt] = {}
        with tempfile.TemporaryDirectory() as meetings:
            try:
                while waiting or running:
                    for slot in range(self.slots):
                        if waiting and slot not in running:
                            meeting = str(Path(meetings, str(len(waiting))))
                            running[slot] = self._start(waiting.pop(), slot, threads, meeting)
                    wait([p.sentinel for each in running.values() for p in each.processes if p.exitcode is None], 1)
                    for slot in [slot for slot, attempt in running.items() if _has_ended(attempt)]:
                        yield running.pop(slot)
            finally:
                _stop([process for attempt in running.values() for process in attempt.processes])

    def _start(self, config: RunConfig, slot: int, threads: int, meeting: str) -> Attempt:
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        if self.gpus:
            mine = [self.gpus[(slot * self.ranks + rank) % len(self.gpus)] for rank in range(self.ranks)]
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(mine)
        log_start = prepare_attempt(RunFolder(Path(config.out_dir)))
        launches = [Launch(rank, self.ranks, rank, meeting) for rank in range(self.ranks)]
        processes = [self._context.Process(target=_rank, args=(config, each, environment)) for each in launches]
        for process in processes:
            process.start()
        return Attempt(config, processes, time.monotonic(), log_start=log_start)


def prepare_attempt(folder: RunFolder) -> int:
    """Claims the log, and clears the last attempt's error so that it cannot pass for this one's.

    Returns the log's length.
    """
    folder.output.claim(LOG_FILE)
    with suppress(InputError):  # a new run has no summary
        summary = folder.summary()
        if summary.pop("error", None):
            folder.write_summary(summary | {"status": "interrupted"})
    with (folder.path / LOG_FILE).open("ab") as log:
        return log.tell()


def process_context() -> Any:
    """Forking after the imports saves each run several seconds, but CUDA does not survive a fork."""
    if _visible_gpus():
        return multiprocessing.get_context("spawn")
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*SLOW_IMPORTS, __name__])
    return context


def _visible_gpus() -> list[str]:
    if not shutil.which("nvidia-smi") or os.environ.get("DS_ACCELERATOR") == "cpu":
        return []
    import torch

    count = torch.cuda.device_count()
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


def _has_ended(attempt: Attempt) -> bool:
    statuses = [process.exitcode for process in attempt.processes]
    failures = [status for status in statuses if status not in (None, 0, EXIT_DIVERGED, EXIT_RESUMABLE)]
    if failures:
        _stop(attempt.processes, patience=0)  # the other ranks would wait for this one
    elif None in statuses:
        return False
    attempt.status = (failures or statuses)[0]
    attempt.seconds = time.monotonic() - attempt.started
    return True


def _stop(processes: list[Any], patience: float = SAVE_TIME_S) -> None:
    deadline = time.monotonic() + patience
    for process in processes:
        process.terminate()
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()


def _rank(config: RunConfig, launch: Launch, environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    with Path(config.out_dir, LOG_FILE).open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    threading.Thread(target=_end_with_the_sweep, daemon=True).start()

    def train(_: object) -> int:
        with launch.speaking_once():
            return run(config, launch)

    sys.exit(run_command(train))


def _end_with_the_sweep() -> None:
    """Even a sweep that is killed outright leaves no run behind to hold its folder."""
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os.kill(os.getpid(), signal.SIGKILL)
