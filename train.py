"""Train a decoder under DeepSpeed. The same command resumes it.

    deepspeed train.py --config pre_rmsnorm optim.lr=3e-3

`python`, `torchrun` and `srun` start it too.
"""

import argparse
import sys
from collections.abc import Sequence

from normlab.common.command import Parser, run_command
from normlab.training.launch import Launch
from normlab.training.stopping import leaving_on_time_warning


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("train", __doc__)
    parser.add_config()
    parser.add_argument("--deepspeed_config", metavar="FILE", help="JSON to merge into the generated DeepSpeed config")
    parser.add_argument("--prepare-only", action="store_true", help="check the config and prepare its data; no GPU")
    # Launchers and their users' habits add these.
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    parser.add_argument("--deepspeed", action="store_true", help=argparse.SUPPRESS)

    launch = Launch.from_environment()
    with leaving_on_time_warning(speaks=launch.rank == 0), launch.speaking_once():
        args = parser.parse_intermixed_args(argv)
        from normlab.configs.loading import load_config
        from normlab.training.job_data import prepare_only
        from normlab.training.runner import run

        if args.prepare_only:
            print(prepare_only(load_config(args.config, args.overrides, args.deepspeed_config)))
            return 0
        return run(load_config(args.config, args.overrides, args.deepspeed_config, launch.world_size), launch)


if __name__ == "__main__":
    sys.exit(run_command(main))
