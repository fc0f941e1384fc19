"""From the sweeps of a ladder of sizes, forecast each placement's largest usable rate for a target config."""

import sys
from collections.abc import Sequence
from pathlib import Path

from normlab.common.command import Parser, run_command
from normlab.common.errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("forecast", __doc__)
    parser.add_argument(
        "sweeps", nargs="+", metavar="SWEEP", help="sweeps or folders of runs; key=value changes the target"
    )
    parser.add_argument("--config", required=True, metavar="TARGET", help="a run config: a path or a shipped name")
    parser.add_argument("--outcome", metavar="SWEEP", help="a sweep at the target's size, to score the forecast by")
    parser.add_out()
    args = parser.parse_intermixed_args(argv)
    overrides = [word for word in args.sweeps if "=" in word and not Path(word).exists()]
    if not (sweeps := [word for word in args.sweeps if word not in overrides]):
        parser.error("name a sweep")

    from normlab.configs.loading import load_config

    target = load_config(args.config, overrides)
    for path in filter(None, [*sweeps, args.outcome]):  # before the slow imports
        if not Path(path).expanduser().is_dir():
            raise InputError(f"There is no run in {path}. Give a run's out_dir, a sweep, or a folder of runs.")

    from normlab.studies.forecast.forecasts import run_forecast

    print(run_forecast(sweeps, target, args.out, args.outcome))
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
