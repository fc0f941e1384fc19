"""muP's coordinate check: a few steps must change the activations by as much at every width and depth."""

import sys
from collections.abc import Sequence

from normlab.configs.command import Parser, listing, positive, run_command

FORMAT_VERSION = 1


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("coordcheck", __doc__)
    parser.add_config()
    sizes = parser.add_mutually_exclusive_group()
    sizes.add_argument(
        "--widths", type=listing(positive), metavar="64,128", help="default: 1, 2, 4 and 8 times its own"
    )
    sizes.add_argument("--depths", type=listing(positive), metavar="2,4", help="vary the depth instead")
    parser.add_argument("--steps", type=positive, default=4, metavar="N", help="default: 4")
    parser.add_out()
    args = parser.parse_intermixed_args(argv)
    if len(args.widths or args.depths or "two") < 2:
        parser.error("give two sizes or more")

    from normlab.configs.loading import load_config
    from normlab.tools.forecasting.coordinates import FLAT, coordinate_study, measure_changes
    from normlab.tools.sweeping.sweep_folder import run_sweep

    config, axis = load_config(args.config, args.overrides), "n_layer" if args.depths else "d_model"
    values = sorted(args.depths or args.widths or [config.model.d_model * times for times in (1, 2, 4, 8)])
    rows = [measure_changes(each) for each in run_sweep(coordinate_study(config, axis, values, args.steps), args.out)]

    import numpy as np

    from normlab.configs.storage import write_json
    from normlab.tools.probing import line_chart, power_law
    from normlab.tools.reporting.plotting import as_svg
    from normlab.tools.reporting.tables import Table, number

    changes = {name: [row[name] for row in rows] for name in rows[0]}
    slopes = {name: power_law(values, series) for name, series in changes.items()}
    is_flat = all(abs(slope) < FLAT for slope in slopes.values())
    result = {"axis": axis, "sizes": values, "changes": changes, "slopes": slopes, "flat": is_flat}
    write_json(args.out / "coordcheck.json", result, FORMAT_VERSION)
    lines = {name: (values, np.array([series])) for name, series in changes.items()}
    figure = line_chart(
        f"After {args.steps} steps, muP {'on' if config.model.mup else 'off'}", axis, "RMS change", lines
    )
    (args.out / "coordcheck.svg").write_bytes(as_svg(figure))
    table = [[name, *map(number, series), number(slopes[name], ".2f")] for name, series in changes.items()]
    print(Table([f"RMS change at {axis}", *map(str, values), "slope"], table).as_text())
    print(f"{'Flat: every' if is_flat else 'Not flat: not every'} slope, log against log, is within ±{FLAT}.")
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
