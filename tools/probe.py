"""Per-layer gradients and residual norms at initialisation, over placements, depths and seeds."""

import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from normlab.configs.command import Parser, listing, positive, progress_bar, run_command

FORMAT_VERSION = 1


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("probe", __doc__)
    parser.add_config()
    parser.add_argument("--placements", type=listing(str), metavar="a,b", help="default: the config's")
    parser.add_argument("--depths", type=listing(positive), metavar="6,12", help="default: the config's")
    parser.add_argument("--seeds", type=listing(int), default=[0, 1, 2], metavar="0,1", help="default: 0,1,2")
    parser.add_out()
    args = parser.parse_intermixed_args(argv)

    from normlab.configs.loading import load_config

    base = load_config(args.config, args.overrides)
    grid = itertools.product(
        args.placements or [base.model.placement], sorted(args.depths or [base.model.n_layer]), args.seeds
    )
    keys = ("model.placement", "model.n_layer", "train.seed")
    configs = [
        load_config(args.config, [*args.overrides, *(f"{key}={value}" for key, value in zip(keys, cell, strict=True))])
        for cell in grid
    ]
    _report(_probe(configs), base.model.norm, args.out)
    return 0


def _probe(configs: list[Any]) -> list[dict]:
    from normlab.data.batches import Batches
    from normlab.data.corpus import open_corpus
    from normlab.training.preflight import choose_micro_batch_size

    corpus, micro_batch_size = open_corpus(configs[0].data), choose_micro_batch_size(configs[0], 1)
    batches = [Batches(corpus, c.model.seq_len, c.train.batch_size, c.train.seed).rows(1) for c in configs]

    import torch

    from normlab.model.decoder import Decoder
    from normlab.model.init import initialise
    from normlab.tools.probing import measure_layers
    from normlab.training.hardware import pick_device

    rows = []
    for config, batch in zip(progress_bar("probe", iterable=configs, delay=1), batches, strict=True):
        model = initialise(Decoder(config.model, corpus.tokenizer.vocab_size), config.train.seed).to(pick_device(0))
        about = {"placement": config.model.placement, "n_layer": config.model.n_layer, "seed": config.train.seed}
        end_id = corpus.tokenizer.end_id if config.train.document_mask else None
        measures = measure_layers(model, torch.from_numpy(batch), micro_batch_size, end_id)
        rows.append({**about, "init": config.model.init_scheme, "norm": config.model.norm, **measures})
    return rows


def _report(rows: list[dict], norm: str, out: Path) -> None:
    from normlab.configs.storage import write_json
    from normlab.tools import probing
    from normlab.tools.reporting.plotting import as_svg
    from normlab.tools.reporting.tables import Table, number

    fits, depths = probing.fit_growth(rows), sorted({row["n_layer"] for row in rows})
    out.mkdir(parents=True, exist_ok=True)
    write_json(out / "probe.json", {"fits": fits, "rows": rows}, FORMAT_VERSION)
    conditions = f"{' or '.join(dict.fromkeys(row['init'] for row in rows))} init, {norm}"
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
