"""This process's place in the job, as its launcher tells it."""

import logging
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from normlab.training.failures import failures_file, report_once


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    meeting_file: str | None = None  # where the ranks find each other, in place of a port

    @classmethod
    def from_environment(cls) -> "Launch":
        """Under deepspeed, torchrun, srun, or none of them."""
        env = os.environ
        if "RANK" in env and "WORLD_SIZE" in env:
            return cls(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)))
        if "SLURM_STEP_NUM_TASKS" in env:  # set by srun alone; a batch script also has SLURM_NTASKS
            return cls(int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_LOCALID"]))
        return cls()

    @contextmanager
    def speaking_once(self) -> Iterator[None]:
        """Messages come from rank 0, and an error from the first rank that has it."""
        if self.world_size == 1:
            yield
            return
        failures = failures_file(self.meeting_file)  # named from the environment, which `export` adds to
        if self.rank:
            logging.getLogger("normlab").setLevel(logging.ERROR)
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            report_once(error, self.rank, failures)

    def export(self) -> None:
        """Set the variables that torch and DeepSpeed read."""
        env = os.environ
        env.update(RANK=str(self.rank), WORLD_SIZE=str(self.world_size), LOCAL_RANK=str(self.local_rank))
        env.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
        if self.world_size > 1 and "SLURM_STEP_NODELIST" in env:
            if "MASTER_ADDR" not in env:
                hosts = subprocess.check_output(
                    ["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]], text=True
                )
                env["MASTER_ADDR"] = hosts.split()[0]
            # A port per job step, below the range that the kernel hands out.
            job_step = int(env["SLURM_JOB_ID"]) * 16 + int(env["SLURM_STEP_ID"])
            env.setdefault("MASTER_PORT", str(20000 + job_step % 9000))
