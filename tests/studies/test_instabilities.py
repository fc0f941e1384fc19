"""The findings on the instabilities say what that study's tables say."""

import csv

from normlab.configs.loading import load_config
from normlab.configs.study import load_study
from normlab.studies.identity import result_settings
from normlab.studies.ladder_tables import rungs_of_tables
from normlab.studies.results import FULL_NAMES
from tests.support import ROOT

FOLDER = ROOT / "experiments/instabilities"


def rows_in(name):
    return list(csv.DictReader((FOLDER / name).read_text().splitlines()))


def measured(name, line):
    (row,) = (row for row in rows_in(f"{name}.csv") if (row["line"], row["lr"]) == (line, "0.001"))
    return rounded(row["mean"])


def rounded(cell):
    return f"{float(format(float(cell), '.2g')):,g}"


def table_lines():
    for rung in rungs_of_tables([FOLDER / "proxies.csv"], load_config("pre_rmsnorm"), []):
        assert rung.beats_bigram and rung.seeds == 2 and rung.best_is_inside and rung.failing_lr
        model = rung.config.model
        name = FULL_NAMES[model.placement]
        measures = [
            measured(each, f"{name}, qk_norm={model.qk_norm}") for each in ("attention_logit_max", "residual_max")
        ]
        cells = [
            name,
            "yes" if model.qk_norm == "head" else "no",
            f"{rung.best_loss:.2f}",
            f"{rung.edge:.2g}",
            *measures,
        ]
        yield f"| {' | '.join(cells)} |"


def test_the_table_of_findings():
    lines = set(table_lines())
    assert len(lines) == 8 and lines <= set((ROOT / "docs/results/findings.md").read_text().splitlines())


def test_every_run_of_the_study_has_its_row():
    assert len(rows_in("proxies.csv")) == len(load_study(FOLDER / "proxies.yaml").cells)


def test_the_study_for_gpus_is_what_the_proxies_stand_for():
    proxies, real = (load_study(FOLDER / name).cells for name in ("proxies.yaml", "on_gpus.yaml"))
    for proxy, wide in zip(proxies, real, strict=True):
        theirs, ours = result_settings(proxy.config), result_settings(wide.config)
        differing = {key for key in theirs | ours if theirs.get(key) != ours.get(key)}
        assert differing == {"model.d_model", "model.n_head", "model.proxy_width", "train.precision", "data.vocab_size"}
        assert proxy.config.model.proxy_width == wide.config.model.d_model
        assert proxy.config.model.head_size == wide.config.model.head_size


def test_the_table_of_the_real_model():
    findings = (ROOT / "docs/results/findings.md").read_text()
    measures = {row["placement"]: row for row in rows_in("on_gpus_measures.csv")}
    rungs = rungs_of_tables([FOLDER / "on_gpus.csv"], load_config("pre_rmsnorm"), [])
    assert len(rungs) == 6
    for rung in rungs:
        model = rung.config.model
        has_qk_norm = model.qk_norm == "head"
        cells = [FULL_NAMES[model.placement], "yes" if has_qk_norm else "no"]
        limit = f"{'' if rung.failing_lr else '≥ '}{rung.edge:.2g}"
        cells += [f"{rung.best_loss:.2f}", limit] if len(rung.losses) > 1 else ["-", "-"]
        cells.append(f"{rung.losses[0.001]:.2f}" if rung.losses[0.001] < rung.bigram_loss else "collapsed")
        for name in ("attention_logit_max", "residual_max"):
            cells.append("-" if has_qk_norm else rounded(measures[model.placement][name]))
        assert f"| {' | '.join(cells)} |" in findings
