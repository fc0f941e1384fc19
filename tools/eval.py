"""A model's loss, perplexity and bits per byte: on all of a source, or on the validation side of prepared tokens."""

import json
import sys
from collections.abc import Sequence

from normlab.common.command import Parser, positive, run_command
from normlab.common.errors import InputError

FORMAT_VERSION = 1
DEFAULT_MAX_CONTEXT = 8192


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("eval", __doc__)
    parser.add_model()
    parser.add_argument("--data", required=True, nargs="+", metavar="SOURCE", help="whatever data.source takes")
    parser.add_argument("--seq-len", type=positive, metavar="N", help="default: the model's context, up to 8192")
    parser.add_reading()
    parser.add_json()
    args = parser.parse_args(argv)

    from normlab.common.storage import strict
    from normlab.configs.loading import data_config
    from normlab.evaluation.texts import open_chunks
    from normlab.hf.finding import find_model

    source = find_model(args.model, args.trust_plugins)
    data = data_config(args.data, vars(args))
    seq_len = args.seq_len or min(source.config.seq_len, DEFAULT_MAX_CONTEXT)
    if seq_len > source.config.seq_len:
        raise InputError(f"The model's context is {source.config.seq_len}. Lower --seq-len.")
    chunks = open_chunks(data, source.tokenizer)

    from normlab.evaluation.scoring import score

    result = score(source, chunks, seq_len)
    if args.json:
        print(json.dumps(strict({"format_version": FORMAT_VERSION, **result})))
    else:
        per_byte = "" if result["bits_per_byte"] is None else f", {result['bits_per_byte']:.4f} bits per byte"
        print(
            f"Loss {result['loss']:.4f} nats per token, perplexity {result['perplexity']:.5g}{per_byte}, "
            f"on {result['tokens']:,} tokens in windows of {seq_len:,}."
        )
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
