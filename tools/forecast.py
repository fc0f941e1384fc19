"""From the sweeps of a ladder of sizes, forecast each placement's largest usable rate for a target config."""

import sys
from collections.abc import Sequence
from pathlib import Path

from normlab.configs.command import Parser, run_command
from normlab.configs.errors import InputError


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

    from normlab.configs.loading import load_config, with_changes
    from normlab.tools.reporting.runs import find_runs

    target, found = load_config(args.config, overrides), find_runs(sweeps)
    trained = find_runs([args.outcome]) if args.outcome else None

    from normlab.tools.forecasting.outlook import outcome_of, outlook
    from normlab.tools.forecasting.rungs import rungs_of
    from normlab.tools.forecasting.writing import write_forecast
    from normlab.tools.reporting.arms import grouped

    rungs, outcomes = rungs_of(found), rungs_of(trained) if trained else []
    if not rungs:
        raise InputError(f"No run in {', '.join(sweeps)} has finished. Run the sweep first.")
    placements, targets = {}, {}
    for alike in grouped(rungs, lambda rung: rung.config.model.placement):
        model = alike[0].config.model
        name = model.placement
        targets[name] = with_changes(target, {"model": model.model_dump(include={"placement", "custom_placements"})})
        placements[name] = outlook(alike, targets[name])
        placements[name]["outcome"] = outcome_of(placements[name], outcomes, targets[name])
    if trained and not any(entry["outcome"] for entry in placements.values()):
        raise InputError(f"{args.outcome} has no finished run with the target's size and settings. Check --outcome.")
    print(write_forecast(dict(sorted(placements.items())), targets, target, rungs + outcomes, args.out))
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
