"""The proxies of shipped models have their blocks, and the findings say what the table of runs says."""

import csv
import json

import pytest

from normlab.configs.loading import load_config
from normlab.configs.study import load_study
from normlab.studies.results import FULL_NAMES
from tests.support import ROOT

FOLDER = ROOT / "experiments/published_scale"


@pytest.mark.parametrize("size", ["1b", "7b"])
def test_a_short_run_has_the_blocks_and_the_learning_rate_of_the_shipped_config(size):
    short, shipped = load_config(FOLDER / f"short_{size}.yaml"), load_config(f"gpt_{size}")
    ours, theirs = short.model.model_dump(), shipped.model.model_dump()
    assert {key for key in ours if ours[key] != theirs[key]} <= {"seq_len", "d_ff", "d_ff_multiple"}
    assert short.model.mlp_width == shipped.model.mlp_width
    assert (short.optim, short.schedule.warmup_steps) == (shipped.optim, shipped.schedule.warmup_steps)

    for cell in load_study(FOLDER / f"proxies_{size}.yaml").cells:
        proxy = cell.config.model
        assert (proxy.n_layer, proxy.proxy_width) == (short.model.n_layer, short.model.d_model)
        assert proxy.mlp_width * proxy.proxy_width == short.model.mlp_width * proxy.d_model


# Perplexities in the LayerNorm Scaling paper, at 130M, 250M, 350M and 1B
PUBLISHED = {
    "post": (26.95, 1410, 1368, 1391),
    "mix": (26.07, 21.39, 1363, 1415),
    "pre": (26.73, 21.92, 19.58, 17.02),
    "scaled": (25.76, 20.35, 18.20, 15.71),
}


def table_lines():
    rows = list(csv.DictReader((FOLDER / "proxies.csv").read_text().splitlines()))
    rows.sort(key=lambda row: (int(row["n_layer"]), int(row["model.proxy_width"])))
    for placement, perplexities in PUBLISHED.items():
        own = [row for row in rows if row["placement"] == placement]
        ours = [f"{float(row['loss']):.2f}" if row["verdict"] in ("stable", "spiky") else "collapsed" for row in own]
        theirs = [f"{each:.2f}" if each < 1000 else "collapsed" for each in perplexities]
        cells = [f"{published} / {measured}" for published, measured in zip(theirs, ours, strict=True)]
        yield f"| {FULL_NAMES[placement]} | {' | '.join(cells)} |"


def test_the_table_of_findings():
    assert set(table_lines()) <= set((ROOT / "docs/results/findings.md").read_text().splitlines())


@pytest.mark.parametrize("size", ["1b", "7b"])
def test_the_forecast_in_the_findings_is_the_recorded_one(size):
    findings = (ROOT / "docs/results/findings.md").read_text()
    limits = json.loads((FOLDER / f"forecast_{size}.json").read_text())["placements"]["pre"]["by_warmup"]
    cells = load_study(FOLDER / f"check_{size}.yaml").cells
    assert {each["warmup_steps"] for each in limits} == {cell.config.schedule.warmup_steps for cell in cells}
    for each in limits:
        limit = f"{each['edge']:.2g} ({each['low']:.2g} to {each['high']:.2g})"
        assert (
            f"| `gpt_{size}` | {each['warmup_steps']} | {limit} | {load_config(f'gpt_{size}').optim.lr} |" in findings
        )
        assert max(cell.config.optim.lr for cell in cells) > each["high"]
