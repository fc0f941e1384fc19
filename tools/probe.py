"""Per-layer gradients and residual norms at initialisation, by placement, depth and seed; or of a trained model."""

import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from normlab.configs.command import Parser, listing, positive, progress_bar, run_command
from normlab.configs.errors import InputError

FORMAT_VERSION = 1
TRAINED_CONTEXT, TRAINED_BATCH_SIZE = 256, 4


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("probe", __doc__)
    parser.add_config(required=False)
    parser.add_argument("--model", metavar="M", help="a run, an export, or a Hugging Face GPT-2 or Llama model")
    parser.add_argument("--placements", type=listing(str), metavar="a,b", help="default: the config's")
    parser.add_argument("--depths", type=listing(positive), metavar="6,12", help="default: the config's")
    parser.add_argument("--seeds", type=listing(int), default=[0, 1, 2], metavar="0,1", help="default: 0,1,2")
    parser.add_out()
    args = parser.parse_intermixed_args(argv)

    from normlab.configs.loading import load_config
    from normlab.tools.exporting.finding import find_model

    base = load_config(args.config, args.overrides)
    if name := args.model or base.train.weights_from:
        if args.placements or args.depths:
            parser.error("a trained model has its own placement and depth")
        source = find_model(name)
        configs = [_fitted_to(source, base, seed) for seed in args.seeds]
    elif args.config:
        source, keys = None, ("model.placement", "model.n_layer", "train.seed")
        depths = sorted(args.depths or [base.model.n_layer])
        cells = itertools.product(args.placements or [base.model.placement], depths, args.seeds)
        changes = ([f"{key}={value}" for key, value in zip(keys, cell, strict=True)] for cell in cells)
        configs = [load_config(args.config, [*args.overrides, *change]) for change in changes]
    else:
        parser.error("give --config or --model")
    _report(_probe(configs, source), configs[0].model.norm, args.out)
    return 0


def _fitted_to(source: Any, base: Any, seed: int) -> Any:
    """The config with the model's shape and tokenizer. Unless it says otherwise, a batch is small."""
    asked = base.model.seq_len if "seq_len" in base.model.model_fields_set else TRAINED_CONTEXT
    batch_size = base.train.batch_size if "batch_size" in base.train.model_fields_set else TRAINED_BATCH_SIZE
    sections = {
        "model": source.config.model_copy(update={"seq_len": min(asked, source.config.seq_len)}),
        "data": base.data.model_copy(update={"tokenizer": str(source.tokenizer_path)}),
        "train": base.train.model_copy(update={"seed": seed, "batch_size": batch_size}),
    }
    return base.model_copy(update=sections)


def _probe(configs: list[Any], source: Any) -> list[dict]:
    from normlab.data.batches import Batches
    from normlab.data.corpus import open_corpus
    from normlab.training.preflight import choose_micro_batch_size

    corpus, micro_batch_size = open_corpus(configs[0].data), choose_micro_batch_size(configs[0], 1)
    if source and corpus.tokenizer.sha256 != source.tokenizer.sha256:
        raise InputError("data.source holds the tokens of another tokenizer than the model's. Give it the text itself.")
    batches = [Batches(corpus, c.model.seq_len, c.train.batch_size, c.train.seed).rows(1) for c in configs]

    import torch

    from normlab.model.decoder import Decoder
    from normlab.model.init import initialise
    from normlab.tools.exporting.loading import build_model
    from normlab.tools.probing import measure_layers
    from normlab.training.hardware import pick_device

    rows, trained = [], source and build_model(source)
    for config, batch in zip(progress_bar("probe", iterable=configs, delay=1), batches, strict=True):
        model = trained or initialise(Decoder(config.model, corpus.tokenizer.vocab_size), config.train.seed)
        if source and source.start_id is not None:
            batch[:, 0] = source.start_id
        about = {"placement": config.model.placement, "n_layer": config.model.n_layer, "seed": config.train.seed}
        end_id = corpus.tokenizer.end_id if config.train.document_mask else None
        measures = measure_layers(model.to(pick_device(0)), torch.from_numpy(batch), micro_batch_size, end_id)
        init = "trained" if source else config.model.init_scheme
        rows.append({**about, "init": init, "norm": config.model.norm, **measures})
    return rows


def _report(rows: list[dict], norm: str, out: Path) -> None:
    from normlab.configs.storage import write_json
    from normlab.tools import probing
    from normlab.tools.reporting.plotting import as_svg
    from normlab.tools.reporting.tables import Table, number

    fits, depths = probing.fit_growth(rows), sorted({row["n_layer"] for row in rows})
    out.mkdir(parents=True, exist_ok=True)
    write_json(out / "probe.json", {"fits": fits, "rows": rows}, FORMAT_VERSION)
    inits = " or ".join(dict.fromkeys(row["init"] for row in rows))
    conditions = f"trained, {norm}" if inits == "trained" else f"{inits} init, {norm}"
    for measure in probing.MEASURES:
        for depth in depths:
            at_depth = [row for row in rows if row["n_layer"] == depth]
            figure = probing.by_block(at_depth, measure, f"{depth} blocks, {conditions}")
            (out / f"{measure}-{depth}-blocks.svg").write_bytes(as_svg(figure))
        if len(depths) > 1:
            (out / f"{measure}-by-depth.svg").write_bytes(as_svg(probing.by_depth(rows, measure, conditions)))

    columns = [
        f"{measure}_{part}" for measure in probing.MEASURES for part in ("first", "last", "growth", "depth_exponent")
    ]
    header = [title for name in ("gradient", "residual") for title in (f"{name}: first", "last", "growth", "k")]
    cells = [[fit["placement"], fit["init"], *(number(fit[column]) for column in columns)] for fit in fits]
    print(Table(["placement", "init", *header], cells).as_text())
    print(f"First and last of {depths[-1]} blocks, with {norm}. growth = log(last / first) / L; last ∝ L^k.")
    print(f"Rows and plots: {out}")


if __name__ == "__main__":
    sys.exit(run_command(main))
