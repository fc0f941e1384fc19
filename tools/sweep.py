"""Run a grid of configs with seeds, and report on it. The same command goes on with a stopped or grown study."""

import sys
from collections.abc import Sequence
from datetime import timedelta

from normlab.configs.command import Parser, positive, run_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("sweep", __doc__)
    parser.add_config("study")
    parser.add_out()
    parser.add_argument("--jobs", type=positive, metavar="N", help="runs at a time; default: what the hardware holds")
    parser.add_argument("--dry-run", action="store_true", help="only count the runs, and time a few steps")
    args = parser.parse_intermixed_args(argv)

    from normlab.configs.study import load_study
    from normlab.tools.sweeping.estimate import expected_seconds
    from normlab.tools.sweeping.pool import Pool
    from normlab.tools.sweeping.sweep_folder import place_runs, run_sweep, unfinished

    study = load_study(args.config, args.overrides)
    if args.dry_run:
        pool, todo = Pool(study.ranks, args.jobs), unfinished(place_runs(study, args.out))
        time = timedelta(seconds=round(expected_seconds(todo, pool) if todo else 0))
        print(f"{len(study.cells)} runs, {len(todo)} to go. Expected time: {time} (h:mm:ss), {pool.slots} at a time.")
        return 0
    run_sweep(study, args.out, args.jobs)

    from normlab.tools.reporting.report import write_report

    print(write_report([args.out], args.out))
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
