"""Continue a prompt with a trained model."""

import itertools
import sys
from collections.abc import Sequence

from normlab.configs.command import Parser, run_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("generate", __doc__)
    parser.add_argument("model", metavar="RUN_OR_EXPORT")
    parser.add_argument("--prompt", required=True, metavar="TEXT")
    parser.add_argument("--max-new-tokens", type=int, default=200, metavar="N", help="default: %(default)s")
    parser.add_argument("--temperature", type=float, default=0.8, metavar="T", help="0 is greedy; default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args(argv)
    if args.max_new_tokens < 0 or not args.temperature >= 0:
        parser.error("--max-new-tokens and --temperature cannot be negative")

    from normlab.model.sampling import sample
    from normlab.tools.exporting.loading import load_model

    model, tokenizer = load_model(args.model)
    prompt = tokenizer.encode(args.prompt) or [tokenizer.end_id or 0]
    tokens = sample(model, prompt, args.max_new_tokens, model.config.seq_len, args.temperature, args.seed)
    print(tokenizer.decode([*prompt, *itertools.takewhile(lambda token: token != tokenizer.end_id, tokens)]))
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
