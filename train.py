"""Train a decoder under DeepSpeed. The same command resumes it.

    deepspeed train.py --config pre_rmsnorm optim.lr=3e-3

`python`, `torchrun` and `srun` start it too.
"""

import argparse
import sys
from collections.abc import Sequence

from normlab.common.command import Parser, run_command
from normlab.training.launch import Launch


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("train", __doc__)
    parser.add_config()
    parser.add_argument("--deepspeed_config", metavar="FILE", help="JSON to merge into the generated DeepSpeed config")
    # Launchers and their users' habits add these.
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    parser.add_argument("--deepspeed", action="store_true", help=argparse.SUPPRESS)

    launch = Launch.from_environment()
    with launch.speaking_once():
        args = parser.parse_intermixed_args(argv)
        from normlab.configs.loading import load_config
        from normlab.training.runner import run

        return run(load_config(args.config, args.overrides, args.deepspeed_config, launch.world_size), launch)


if __name__ == "__main__":
    sys.exit(run_command(main))
