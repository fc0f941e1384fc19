"""Draw one figure for a paper from runs and sweeps, and write its numbers to a CSV file beside it.

    normlab plot runs/study --y grad_norm --x layer --step 1 --out gradients.pdf
    normlab plot runs/study --y residual_rms --x step --out residual.pdf
    normlab plot runs/study --y val_loss --x lr --out loss.pdf
    normlab plot runs/sizes --y max_usable_lr --x params --out limit.pdf

A line is one configuration, at its best learning rate unless --x is lr. Its band spans the seeds, and a cross marks
runs that failed.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from normlab.util.console import Parser, positive, run_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("plot", __doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN_OR_SWEEP", help="a run, a sweep, or any folder of runs")
    parser.add_argument("--y", required=True, metavar="MEASURE", help="such as loss, grad_norm or residual_rms")
    parser.add_argument("--x", required=True, choices=("step", "layer", "lr", "params"), help="the horizontal axis")
    parser.add_argument("--step", type=positive, metavar="N", help="the step to show; default: each run's last")
    parser.add_argument("--by", metavar="KEY", help="a line for each value of a setting, such as optim.lr; or `layer`")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="ending in .pdf, .svg or .png")
    args = parser.parse_intermixed_args(argv)

    from normlab.report.plot import PlotRequest, write_plot

    print(write_plot(args.runs, PlotRequest(args.y, args.x, args.step, args.by), args.out.expanduser()))
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
