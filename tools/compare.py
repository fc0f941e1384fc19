"""Set runs side by side."""

import sys
from collections.abc import Sequence
from pathlib import Path

from normlab.configs.command import Parser, run_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("compare", __doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN_OR_SWEEP")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR")
    args = parser.parse_intermixed_args(argv)

    from matplotlib.figure import Figure

    from normlab.tools.reporting.runs import find_runs
    from normlab.tools.reporting.tables import as_text, number

    runs = find_runs(args.runs)
    header = [
        "run",
        "init",
        "norm",
        "verdict",
        "val loss",
        "unigram",
        "step-1 gradient, first > last block",
        "final residual RMS",
    ]
    rows = [
        [
            run.name,
            run.config.model.init,
            run.config.model.norm,
            run.outcome,
            *(number(run.summary[key], ".3f") for key in ("val_loss", "unigram_loss")),
            " > ".join(number(run.figure("layer_grad_norm", 0, layer)) for layer in (0, -1)),
            " > ".join(number(run.figure("layer_residual_rms", -1, layer)) for layer in (0, -1)),
        ]
        for run in runs
    ]
    print(as_text(header, rows))
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    losses, gradients, residuals = figure.subplots(1, 3)
    for run in runs:
        losses.plot(range(1, len(run.history.losses) + 1), run.history.losses, label=run.name, linewidth=0.8)
        if run.monitored:
            gradients.semilogy(run.layers("layer_grad_norm")[0], marker=".")
            residuals.semilogy(run.layers("layer_residual_rms")[-1], marker=".")
    losses.set(xlabel="step", ylabel="training loss")
    gradients.set(xlabel="block", ylabel="gradient norm at step 1")
    residuals.set(xlabel="block", ylabel="residual RMS at the end")
    losses.legend()
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "overview.png", dpi=120)
    print(f"Plot: {args.out / 'overview.png'}")
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
