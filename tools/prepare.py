"""Tokenize a corpus into a folder that data.source can name. The same command goes on after a kill."""

import sys
from collections.abc import Sequence

from normlab.configs.command import Parser, run_command
from normlab.configs.errors import InputError

FLAGS = {
    "tokenizer": ("T", "bpe (the default), char, byte, a sentencepiece model, a tokenizer.json, or hf://ORG/NAME"),
    "vocab_size": ("N", "entries of a bpe tokenizer; default: 2048"),
    "text_field": ("F", "the field or column with the text; default: text or content"),
    "encoding": ("E", "default: UTF-8, or what a byte order mark says"),
    "val_fraction": ("X", "the share kept for validation; default: 0.1"),
    "max_tokens": ("N", "stop after this many tokens, such as 10e9"),
    "subset": ("NAME", "of a Hub dataset"),
    "split": ("NAME", "of a Hub or saved dataset; default: train"),
    "revision": ("REV", "of a Hub dataset"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("prepare", __doc__)
    parser.add_argument("source", nargs="+", metavar="SOURCE", help="a file, folder, glob or hf://datasets/ORG/NAME")
    parser.add_out()
    for key, (metavar, meaning) in FLAGS.items():
        parser.add_argument(f"--{key.replace('_', '-')}", metavar=metavar, help=meaning)
    parser.add_argument("--skip-broken", action="store_true", help="skip and count broken records")
    settings = vars(parser.parse_intermixed_args(argv))
    out = settings.pop("out")

    from normlab.configs.loading import validate
    from normlab.configs.locking import LOCK_FILE, sole_writer
    from normlab.configs.parsing import parse_value
    from normlab.configs.schema import DataConfig
    from normlab.data import shards
    from normlab.data.prepare import Source, prepare
    from normlab.data.tokenizer_files import given_tokenizer

    settings["max_tokens"] = parse_value(settings["max_tokens"] or "null", "--max-tokens")
    config = validate(DataConfig, {key: value for key, value in settings.items() if value is not None})
    given, source = given_tokenizer(config.tokenizer), Source.find(config.sources, config)
    if (out / shards.META_FILE).is_file() and shards.is_ours(out):
        if shards.Prepared(out).meta["recipe"] != source.recipe(given):
            raise InputError(f"{out} was prepared from other files or settings. Delete it, or choose another --out.")
    elif not shards.is_ours(out) and any(path.name != LOCK_FILE for path in out.glob("*")):
        raise InputError(f"{out} is not empty. Choose another --out.")
    with sole_writer(out):
        meta = prepare(source, given, out, standalone=True).meta
    documents = f"{meta['documents']:,} document(s), " if meta["documents"] else ""
    print(
        f"{documents}{meta['train_tokens']:,} training and {meta['val_tokens']:,} validation tokens, "
        f"{meta['vocab_size']:,} entries. Train on them with data.source={out}"
    )
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
