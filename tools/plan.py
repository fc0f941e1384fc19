"""A run's parameters, tokens, FLOPs, memory, checkpoint size and GPU-hours, and settings with which it fits."""

import json
import logging
import sys
from collections.abc import Sequence

from normlab.configs.command import Parser, between, positive, run_command
from normlab.configs.errors import InputError, suggest

log = logging.getLogger("normlab")

FORMAT_VERSION = 1


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("plan", __doc__)
    parser.add_config()
    parser.add_argument("--gpus", type=positive, metavar="N", help="ranks, over all nodes; default: those at hand")
    parser.add_argument("--gpu", metavar="NAME", help="such as A100, or cpu; default: the one at hand, else H100")
    parser.add_argument("--mfu", type=between(0.001, 1), default=0.4, metavar="X", help="assumed; default: 0.4")
    parser.add_json()
    args = parser.parse_intermixed_args(argv)

    from normlab.configs.loading import load_config
    from normlab.data.corpus import expected_vocab_size
    from normlab.training.preflight import choose_micro_batch_size
    from normlab.training.pretrained import with_pretrained_shape

    config = with_pretrained_shape(load_config(args.config, args.overrides))
    choose_micro_batch_size(config, args.gpus or 1)
    vocab_size = expected_vocab_size(config.data)
    if {"offload_optimizer", "offload_param"} & config.deepspeed.get("zero_optimization", {}).keys():
        log.warning("The estimate leaves offloading out, so the GPU will need less than it says.")

    from normlab.tools.planning.budget import Target, budget
    from normlab.training.costs import GPUS

    names = {name.lower(): name for name in (*GPUS, "cpu")}
    if args.gpu and args.gpu.lower() not in names:
        raise InputError(f"There is no data sheet for {args.gpu}. {suggest(args.gpu, names)}")
    plan = budget(config, vocab_size, Target.of(args.gpu and names[args.gpu.lower()], args.gpus), args.mfu)
    print(json.dumps({"format_version": FORMAT_VERSION, **plan}) if args.json else _as_text(plan))
    return 0


def _as_text(plan: dict) -> str:
    by_stage = ", ".join(f"{size:.3g} GB under ZeRO {stage}" for stage, size in plan["memory_gb_by_stage"].items())
    lines = {
        "Parameters": f"{plan['params']:,}",
        "Tokens": f"{plan['tokens']:,}, or {plan['tokens'] / plan['params']:.3g} a parameter",
        "FLOPs": f"{plan['flops']:.3g}",
        "A checkpoint": f"{plan['checkpoint_gb']:.3g} GB",
        "Hardware": f"{plan['gpus']} × {plan['hardware']} with {plan['memory_gb']:.0f} GB each, in {plan['precision']}",
        "Memory a rank": f"{by_stage}, at micro-batch {plan['micro_batch_size']}",
    }
    if hours := plan["gpu_hours"]:
        lines["GPU-hours"] = f"{hours:,.2f}, or {hours / plan['gpus']:,.2f} hours, if MFU is {plan['mfu']:.0%}"
    if fit := plan["fit"]:
        settings = " ".join(f"train.{key}={json.dumps(value)}" for key, value in fit.items() if key != "memory_gb")
        lines["It fits"] = f"in {fit['memory_gb']:.3g} GB with {settings}"
    else:
        lines["It does not fit"] = "Use more GPUs, a shorter context, or deepspeed.zero_optimization.offload_optimizer"
    return "\n".join(f"{name:<17}{text}" for name, text in lines.items())


if __name__ == "__main__":
    sys.exit(run_command(main))
