"""Reporting a failure of a job with several ranks: once, with its rank.

A rank can fail before the ranks have met, so they learn of each other's failures through a file, with a line for each
distinct one. Nodes that do not share that file report once each.
"""

import hashlib
import os
import re
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil
from filelock import FileLock

from normlab.common.command import NO_ROOM, say
from normlab.common.errors import EXIT_BAD_INPUT, EXIT_RESUMABLE, InputError, Interruption, plugin_failure
from normlab.common.storage import cache_folder

EXIT_CRASHED = 1
TIME_TO_SPEAK_S = 2  # a launcher ends all ranks once one has exited, so a silent rank waits for the one that reports
FORWARDING_ADVICE = (
    "The deepspeed launcher passes HF_TOKEN and NORMLAB_CACHE to its nodes only from lines such as NAME=value in "
    "~/.deepspeed_env."
)


class LostRank(Interruption):
    """An exchange failed, because another rank has ended or did not answer in time."""


@dataclass(frozen=True)
class Failure:
    status: int  # first on its line: train.sbatch reads it
    digest: str
    time: float


def report_once(error: BaseException, rank: int, path: Path) -> NoReturn:
    """Raises the error with its rank, or exits in silence where another rank has reported it or its cause."""
    mine = Failure(_exit_status(error), _digest(error), time.time())
    is_consequence = isinstance(error, LostRank | KeyboardInterrupt)
    try:
        reported = _find_or_record(mine, is_consequence, path)
    except (OSError, NotImplementedError, ValueError):  # no room, no locks or a damaged file: better twice than never
        reported = None
    if reported:
        time.sleep(max(reported.time + TIME_TO_SPEAK_S - time.time(), 0))
        raise SystemExit(reported.status)

    who = f"Rank {rank} on {socket.gethostname()}"
    advice = f" {FORWARDING_ADVICE}" if _may_lack_a_variable(error) else ""
    if isinstance(error, InputError):
        raise InputError(f"{who}: {error}{advice}") from None
    if isinstance(error, Interruption):
        raise Interruption(f"{who}: {error}") from None
    if not isinstance(error, KeyboardInterrupt):
        say(f"{who} failed.{advice}")
    raise error


def is_missing_from_launcher(variable: str) -> bool:
    """Whether the deepspeed launcher started this rank on one of several nodes, and without the variable."""
    return os.environ.get("CROSS_SIZE", "1") != "1" and variable not in os.environ


def _may_lack_a_variable(error: BaseException) -> bool:
    is_about_the_hub = "HF_TOKEN" in str(error) or type(error).__module__.startswith("huggingface_hub")
    if is_about_the_hub and is_missing_from_launcher("HF_TOKEN"):
        return True
    return (is_about_the_hub or isinstance(error, OSError)) and is_missing_from_launcher("NORMLAB_CACHE")


def _exit_status(error: BaseException) -> int:
    """What `run_command` will make of it."""
    if isinstance(error, Interruption | KeyboardInterrupt) or (isinstance(error, OSError) and error.errno in NO_ROOM):
        return EXIT_RESUMABLE
    is_bad_path = isinstance(error, OSError) and error.filename is not None
    if isinstance(error, InputError) or is_bad_path or plugin_failure(error):
        return EXIT_BAD_INPUT
    return EXIT_CRASHED


def _digest(error: BaseException) -> str:
    """Errors that differ only in their numbers, such as a rank or a count of bytes, are the same."""
    return _short_hash(type(error).__name__ + re.sub(r"0x[0-9a-f]+|\d+", "", str(error)))


def failures_file(meeting_file: str | None) -> Path:
    """No two jobs that run at the same time have the same one."""
    if meeting_file:
        return Path(f"{meeting_file}.failures")
    if named := os.environ.get("NORMLAB_FAILURES"):
        return Path(named)
    address = os.environ.get("MASTER_ADDR", "")
    if address in ("localhost", "::1") or address.startswith("127."):
        address = socket.gethostname()
    names = ("MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID", "TORCHELASTIC_RESTART_COUNT")
    return cache_folder() / "failures" / _short_hash(repr([address, *map(os.environ.get, names)]))


def _find_or_record(mine: Failure, is_consequence: bool, path: Path) -> Failure | None:
    """The failure that makes this one not worth reporting, if there is one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    started = psutil.Process().create_time() - 1  # older lines are of an earlier job on the same port
    with FileLock(f"{path}.lock", timeout=10):
        lines = path.read_text().splitlines() if path.exists() else []
        failures = [Failure(int(status), digest, float(at)) for status, digest, at in map(str.split, lines)]
        failures = [failure for failure in failures if failure.time >= started]
        for failure in failures:
            if is_consequence or failure.digest == mine.digest:
                return failure
        path.write_text("".join(f"{each.status} {each.digest} {each.time}\n" for each in [*failures, mine]))
    return None


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:20]
