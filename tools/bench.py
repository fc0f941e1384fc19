"""Time a config's training step on one device: beside transformers, and with one setting changed at a time."""

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from normlab.configs.command import Parser, between, listing, run_command
from normlab.configs.errors import suggest

FORMAT_VERSION = 1
PARTS = ("transformers", "placement", "norm", "zero", "monitor")
DEFAULT_CONFIG = "shakespeare_nanogpt"


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("bench", __doc__)
    parser.add_config(f"run config (default: {DEFAULT_CONFIG})", required=False)
    parser.add_argument("--only", type=listing(str), default=PARTS, metavar="a,b", help=f"of {', '.join(PARTS)}")
    parser.add_argument(
        "--seconds", type=between(0, 3600), default=1.5, metavar="S", help="per comparison; default: 1.5"
    )
    parser.add_json()
    args = parser.parse_intermixed_args(argv)
    if unknown := next((part for part in args.only if part not in PARTS), None):
        parser.error(f"--only cannot be {unknown}. {suggest(unknown, PARTS).rstrip('.')}")

    from normlab.configs.loading import load_config
    from normlab.training.preflight import preflight

    with tempfile.TemporaryDirectory() as scratch:
        config = preflight(
            load_config(args.config or DEFAULT_CONFIG, [*args.overrides, f"out_dir={scratch}/a"]), 1
        ).config

        from normlab.tools.benchmarking.comparisons import benchmark

        result = benchmark(config, args.only, args.seconds, Path(scratch))
    print(json.dumps({"format_version": FORMAT_VERSION, **result}) if args.json else _as_text(result))
    return 0


def _as_text(result: dict) -> str:
    from normlab.tools.reporting.tables import Table, number

    machine, theirs = result["hardware"], result["transformers"]
    formats = {"tokens_per_s": ",.0f", "step_s": ".4f", "peak_memory_mb": ",.0f", "share_of_peak": ".0%", "steps": "d"}
    sides = {"normlab": result["normlab"]} | ({theirs["architecture"]: theirs} if theirs else {})
    rows = [[name, *(number(side[key], spec) for key, spec in formats.items())] for name, side in sides.items()]
    parts = [
        f"{result['params']:,} parameters on {machine['gpu'] or machine['cpu']}: {result['precision']}, "
        f"ZeRO {result['zero_stage']}, {result['threads']} thread(s){', compiled' * result['compiled']}",
        Table(["", "tokens/s", "s a step", "peak MB", "of the matmul peak", "steps timed"], rows).as_text(),
    ]
    if theirs:
        low, high = result["speedup_range"]
        parts.append(
            f"normlab runs at {result['speedup']:.2f} times its speed; single turns gave {low:.2f} to {high:.2f}."
        )
    if result["costs"]:
        rows = [
            [
                f"{cost['key']}={cost['value']}",
                number(cost["step_time_ratio"], ".2f"),
                number(cost["peak_memory_mb"], ",.0f"),
            ]
            for cost in result["costs"]
        ]
        parts.append(Table(["with", "step time, relative", "peak MB"], rows).as_text())
    return "\n\n".join(parts)


if __name__ == "__main__":
    sys.exit(run_command(main))
