"""Train smaller models within a budget, and advise a placement, a learning rate and a warmup for a planned run.

The same command goes on after a stop, and a larger budget adds to the runs that are there.
"""

import argparse
import logging
import shlex
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from normlab.util.console import Parser, between, counted, listing, run_command
from normlab.util.cores import MAX_JOBS
from normlab.util.errors import InputError

if TYPE_CHECKING:
    from normlab.configs.schema import RunConfig
    from normlab.studies.advice_plan import Budget

log = logging.getLogger("normlab.tools.advise")

MAX_RANKS = 4096
MAX_GPUS = 1_000_000


def main(argv: Sequence[str] | None = None) -> int:
    began = time.monotonic()
    parser = Parser("advise", __doc__)
    parser.add_config("planned run's config")
    parser.add_argument("--budget", required=True, metavar="AMOUNT", help="such as 30min, 12h or 200gpuh")
    parser.add_out()
    parser.add_argument(
        "--placements",
        type=listing(str),
        metavar="A,B",
        help="default: peri, pre, sandwich, post and the planned run's",
    )
    parser.add_argument(
        "--ranks", type=between(1, MAX_RANKS, int), default=1, metavar="N", help="the fewest of each run"
    )
    parser.add_argument("--gpu", metavar="NAME", help="to plan for, such as A100; default: the one at hand, else H100")
    parser.add_argument(
        "--jobs", type=between(1, MAX_JOBS, int), metavar="N", help="runs at a time; default: what the hardware holds"
    )
    parser.add_argument("--gpus", type=between(1, MAX_GPUS, int), metavar="N", help="the most that may work at once")
    parser.add_argument("--deadline", metavar="TIME", help="on the clock from the first call, such as 5d")
    parser.add_argument(
        "--compare",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="a further setting, such as model.qk_norm=none,head",
    )
    parser.add_argument("--slurm", action="store_true", help="write a Slurm job array of the runs that are due")
    parser.add_argument("--dry-run", action="store_true", help="only show the small models and their cost")
    args = parser.parse_intermixed_args(argv)

    from normlab.configs.loading import load_config
    from normlab.data.hub import pinned_in
    from normlab.studies.advice_plan import Budget, deadline_seconds

    budget = Budget.parse(args.budget)
    args.words = sys.argv[1:] if argv is None else argv
    args.deadline_s = deadline_seconds(args.deadline)
    target = load_config(args.config, args.overrides)

    if args.slurm and not budget.counts_gpus:
        raise InputError("A job array's time in the queue is not ours to keep. With --slurm, give GPU-hours: 200gpuh.")
    with pinned_in(args.out):
        print(_advise(target, budget, args, began))
    return 0


def _advise(target: "RunConfig", budget: "Budget", args: argparse.Namespace, began: float) -> str:
    """Returns what the terminal shows. `began` is the command's start, by `time.monotonic`."""
    from normlab.data.corpus import expected_vocab_size
    from normlab.report.advice import describe_plan, write_advice
    from normlab.runs.study_folder import SCRIPT_FILE
    from normlab.studies.advice_plan import design_for, find_hardware, ladder_sizes, settling_cost
    from normlab.studies.advise import Scheduler, advice_of, resume_or_begin, save_progress
    from normlab.studies.pool import Pool
    from normlab.util.locks import sole_writer

    out = args.out
    ladder_sizes(target, args.ranks)  # a target that can have no ladder is refused before its data is touched
    is_elsewhere = args.slurm or args.dry_run
    hardware = find_hardware(
        budget,
        expected_vocab_size(target.data),
        args.gpu,
        args.ranks,
        args.jobs,
        is_elsewhere,
        args.gpus,
        args.deadline_s,
    )
    design = design_for(target, args.placements, hardware, budget.seconds, args.compare)
    design, progress = resume_or_begin(design, budget, args.ranks, out)
    if args.dry_run:
        return describe_plan(design, hardware, budget, settling_cost(design, hardware))

    if not args.slurm:
        Pool(args.ranks, args.jobs)  # refuses more ranks than this machine takes
    with sole_writer(out):
        design, progress = resume_or_begin(design, budget, args.ranks, out)  # another call may have ended
        scheduler = Scheduler(design, progress, hardware, budget, out)
        where = "a Slurm cluster" if args.slurm else hardware.name  # a cluster's GPUs are only assumed
        log.info(
            f"Small models from {design.sizes[0].name} up, for {budget}, on {where}. {len(scheduler.results)} done."
        )
        if not args.slurm:
            scheduler.run_here(args.jobs, began)
        elif tasks := scheduler.write_array(args.jobs):
            return (
                f"Submit {counted(tasks, 'run')}:\n"
                f"  sbatch {shlex.quote(str(out / SCRIPT_FILE))}\n"
                f"When they have ended, run this command again. {budget.spell(progress.spent_s)} of {budget} is spent."
            )
        save_progress(progress, out)
        return write_advice(advice_of(scheduler, where), out, args.words)


if __name__ == "__main__":
    sys.exit(run_command(main))
