"""Run a grid of configs with seeds, and report on it. The same command goes on with a stopped or grown study."""

import shlex
import sys
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from normlab.configs.command import Parser, positive, run_command

if TYPE_CHECKING:
    from normlab.configs.study import Study


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("sweep", __doc__)
    parser.add_config("study")
    parser.add_out()
    parser.add_argument("--jobs", type=positive, metavar="N", help="runs at a time; default: what the hardware holds")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--dry-run", action="store_true", help="only count the runs, and time a few steps")
    instead.add_argument("--slurm", action="store_true", help="write a Slurm job array of the runs that are due")
    args = parser.parse_intermixed_args(argv)

    from normlab.configs.study import load_study
    from normlab.tools.sweeping.slurm import SCRIPT_FILE, write_job_array
    from normlab.tools.sweeping.sweep_folder import run_sweep

    study = load_study(args.config, args.overrides)
    if args.dry_run:
        print(_expectation(study, args.out, args.jobs))
        return 0
    if not args.slurm:
        run_sweep(study, args.out, args.jobs)
    elif tasks := write_job_array(study, args.out, args.jobs):
        print(f"Submit {tasks} run(s) with your cluster's flags, such as --gpus-per-node and --time:")
        print(f"  sbatch {shlex.quote(str(args.out / SCRIPT_FILE))}")
        print("When they have ended, run this command again. Once no run is due, it writes the report.")
        return 0

    from normlab.tools.reporting.report import write_report

    print(write_report([args.out], args.out))
    return 0


def _expectation(study: "Study", out: Path, jobs: int | None) -> str:
    from normlab.tools.sweeping.estimate import expected_seconds
    from normlab.tools.sweeping.pool import Pool
    from normlab.tools.sweeping.sweep_folder import place_runs, unfinished

    pool, todo = Pool(study.ranks, jobs), unfinished(place_runs(study, out))
    time = timedelta(seconds=round(expected_seconds(todo, pool) if todo else 0))
    line = f"{len(study.cells)} runs, {len(todo)} to go. Expected time: {time} (h:mm:ss), {pool.slots} at a time."
    return line + " That is the whole grid; the search runs only a part of it." * bool(study.search)


if __name__ == "__main__":
    sys.exit(run_command(main))
