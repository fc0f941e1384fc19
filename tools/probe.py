"""Per-layer gradients and residual norms at initialisation, by placement, depth and seed; or of a trained model."""

import sys
from collections.abc import Sequence

from normlab.common.command import Parser, between, listing, positive, run_command
from normlab.common.cores import MAX_JOBS

MAX_SEED = 2**63 - 1


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("probe", __doc__)
    parser.add_config(required=False)
    parser.add_argument("--model", metavar="M", help="a run, an export, or a Hugging Face GPT-2 or Llama model")
    parser.add_argument("--placements", type=listing(str), metavar="a,b", help="default: the config's")
    parser.add_argument("--depths", type=listing(positive), metavar="6,12", help="default: the config's")
    parser.add_argument(
        "--seeds", type=listing(between(0, MAX_SEED, int)), default=[0, 1, 2], metavar="0,1", help="default: 0,1,2"
    )
    parser.add_argument(
        "--jobs", type=between(1, MAX_JOBS, int), metavar="N", help="models at a time; default: by the cores"
    )
    parser.add_trust()
    parser.add_out()
    args = parser.parse_intermixed_args(argv)

    from normlab.configs.loading import load_config
    from normlab.hf.finding import find_model
    from normlab.studies.probe_runs import fresh_configs, run_probe, trained_config

    base = load_config(args.config, args.overrides)
    if name := args.model or base.train.weights_from:
        if args.placements or args.depths:
            parser.error("a trained model has its own placement and depth")
        source = find_model(name, args.trust_plugins)
        configs = [trained_config(source, base, seed) for seed in args.seeds]
    elif args.config:
        source = None
        placements = args.placements or [base.model.placement]
        configs = fresh_configs(
            args.config, args.overrides, placements, args.depths or [base.model.n_layer], args.seeds
        )
    else:
        parser.error("give --config or --model")
    print(run_probe(configs, source, args.out, args.jobs))
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
