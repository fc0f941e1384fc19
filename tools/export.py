"""Write a run's model as safetensors, with its config and tokenizer."""

import sys
from collections.abc import Sequence

from normlab.configs.command import Parser, run_command
from normlab.configs.errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("export", __doc__)
    parser.add_argument("run", metavar="RUN", help="a run, one of its checkpoints, or a sweep for its best run")
    parser.add_out()
    args = parser.parse_args(argv)
    if args.out.exists() and any(args.out.iterdir()) and not (args.out / "normlab_tokenizer.json").is_file():
        raise InputError(f"{args.out} is not empty, and not an export. Choose another --out.")

    from safetensors.torch import save_file

    from normlab.configs.storage import write_json
    from normlab.tools.exporting.loading import EXPORT_VERSION, load_model

    model, tokenizer = load_model(args.run)
    tokenizer.save(args.out)
    save_file(dict(model.named_parameters()), args.out / "model.safetensors", metadata={"format": "pt"})
    config = {"model_type": "normlab", "vocab_size": model.vocab_size, "model": model.config.model_dump(mode="json")}
    write_json(args.out / "config.json", config, EXPORT_VERSION)
    print(f"Exported to {args.out}")
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
