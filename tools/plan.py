"""A run's parameters, tokens, FLOPs, memory, checkpoint size and GPU-hours, and settings with which it fits."""

import json
import sys
from collections.abc import Sequence

from normlab.common.command import Parser, between, run_command

MAX_GPUS = 1_000_000
FORMAT_VERSION = 1


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("plan", __doc__)
    parser.add_config()
    parser.add_argument(
        "--gpus", type=between(1, MAX_GPUS, int), metavar="N", help="ranks, over all nodes; default: those at hand"
    )
    parser.add_argument("--gpu", metavar="NAME", help="such as A100, or cpu; default: the one at hand, else H100")
    parser.add_argument("--mfu", type=between(0.001, 1), default=0.4, metavar="X", help="assumed; default: 0.4")
    parser.add_json()
    args = parser.parse_intermixed_args(argv)

    from normlab.configs.loading import load_config
    from normlab.perf.plan.plans import plan_run

    plan = plan_run(load_config(args.config, args.overrides), args.gpu, args.gpus, args.mfu)
    print(json.dumps({"format_version": FORMAT_VERSION, **plan.as_json()}) if args.json else plan.as_text())
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
