"""Train the first steps of a planned run, at its own learning rate and then at raised ones, to test its stability.

The real run can continue from the steps at the planned learning rate. The exit status is 0 if those passed, 3 if they
were degraded or failed, and 75 if the test is undecided or its jobs have yet to run. So `normlab stress ... && launch`
launches only after a pass.
"""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from normlab.util.console import MAX_RANKS, Parser, between, positive, run_command
from normlab.util.errors import EXIT_DIVERGED, EXIT_RESUMABLE, InputError

if TYPE_CHECKING:
    from normlab.config.schema import RunConfig

_EXIT_STATUS = {"passed": 0, "degraded": EXIT_DIVERGED, "failed": EXIT_DIVERGED, "undecided": EXIT_RESUMABLE}


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("stress", __doc__)
    parser.add_config("planned run's config")
    parser.add_out()
    parser.add_compare()
    what = "number of steps of each run; default: twice the warmup, and at least 300"
    parser.add_argument("--steps", type=positive, metavar="N", help=what)
    what = "total cost of the runs at raised learning rates: a share of the planned run, a time or GPU-hours; "
    what += "default: 5%%"
    parser.add_argument("--budget", default="5%", metavar="AMOUNT", help=what)
    what = "number of GPUs or CPU ranks per run; default: --gpus, or all GPUs of this machine"
    parser.add_argument("--ranks", type=between(1, MAX_RANKS, int), metavar="N", help=what)
    parser.add_hardware()
    parser.add_argument("--dry-run", action="store_true", help="only show the runs and their cost")
    args = parser.parse_intermixed_args(argv)

    from normlab.config.loading import load_config

    planned = load_config(args.config, args.overrides)

    from normlab.data.hub import pinned_in

    with pinned_in(args.out):
        return _stress(planned, args)


def _stress(planned: "RunConfig", args: argparse.Namespace) -> int:
    from normlab.data.corpus import expected_vocab_size
    from normlab.hf.pretrained import with_pretrained_shape
    from normlab.report.dry_runs import describe_stress_plan
    from normlab.sweep.budget import Budget, find_hardware
    from normlab.sweep.pool import Pool, visible_gpus
    from normlab.sweep.slurm import how_to_submit, run_or_submit
    from normlab.sweep.stress import (
        StressPlan,
        check_stress_folder,
        discard_raised_checkpoints,
        stress_queue,
        stress_results,
    )
    from normlab.sweep.study import compared_values
    from normlab.training.preflight import choose_micro_batch_size
    from normlab.util.locks import working_in

    if args.budget.endswith("%") and not re.fullmatch(r"\d{1,6}(\.\d+)?%", args.budget):
        raise InputError(
            f"The budget cannot be {args.budget[:40]!r}. Write a share, a time or GPU-hours: 5%, 2h or 50gpuh."
        )
    budget = float(args.budget[:-1]) / 100 if args.budget.endswith("%") else Budget.parse(args.budget)
    planned = with_pretrained_shape(planned)
    compared = compared_values(planned, args.compare)
    is_elsewhere = args.slurm or args.dry_run
    counts_gpus = budget.counts_gpus if isinstance(budget, Budget) else False
    counts_gpus |= is_elsewhere and bool(args.slurm or args.gpu or args.gpus)
    ranks = args.ranks or args.gpus or (1 if args.slurm else len(visible_gpus()) or 1)
    hardware = find_hardware(
        counts_gpus, expected_vocab_size(planned.data), args.gpu, ranks, None, is_elsewhere, args.gpus
    )
    if hardware.is_cluster and not (args.ranks or args.gpus):
        hardware = hardware.with_fitting_ranks(planned)
    for phase in planned.phase_configs:
        choose_micro_batch_size(phase, hardware.ranks)  # refuses a batch that does not divide among the ranks
    plan = StressPlan.of(planned, compared, args.steps, budget, hardware)
    check_stress_folder(args.out)
    if args.dry_run:
        print(describe_stress_plan(plan))
        return 0

    from normlab.report.stress import write_stress

    if not args.slurm:
        Pool(hardware.ranks)  # refuses more ranks than this machine takes
    with working_in(args.out):
        queue = stress_queue(plan, args.out)
        # On a CPU a run takes all the cores, as the real one will. Another thread count would change the rounding.
        at_once = hardware.gpus // hardware.ranks if hardware.gpus else None if args.slurm else 1
        is_waiting = run_or_submit(queue, at_once, None, args.slurm)
        discard_raised_checkpoints(queue)
        if is_waiting:
            print(how_to_submit(args.out))
            return EXIT_RESUMABLE
        print(write_stress(plan, queue, args.slurm)[1])
        return _EXIT_STATUS[stress_results(queue)[0].verdict]


if __name__ == "__main__":
    sys.exit(run_command(main))
