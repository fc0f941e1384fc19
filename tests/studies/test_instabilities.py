"""The findings on the instabilities say what that study's tables say."""

import csv
from statistics import fmean

from experiments.held_out.score import read_first_steps
from normlab.analysis.curves import lr_curves
from normlab.analysis.table import read_runs
from normlab.config.identity import result_settings
from normlab.config.placements import FULL_NAMES
from normlab.sweep.study import load_study
from tests.support import ROOT

FOLDER = ROOT / "experiments/instabilities"


def rows_in(name):
    return list(csv.DictReader((FOLDER / name).read_text().splitlines()))


def measured(name, line):
    (row,) = (row for row in rows_in(f"{name}.csv") if (row["line"], row["lr"]) == (line, "0.001"))
    return rounded(row["mean"])


def rounded(cell):
    return f"{float(format(float(cell), '.2g')):,g}"


def curves_in(name):
    return lr_curves(read_runs([FOLDER / name]).rows)[0]


def names(curve):
    return [FULL_NAMES[curve.example.placement], "yes" if curve.example.settings["model.qk_norm"] == "head" else "no"]


def loss_and_limits(curve):
    failing = f"{curve.first_failing_lr:g}" if curve.first_failing_lr else f"above {max(curve.runs):g}"
    return [f"{curve.best_loss:.2f}", f"{curve.interpolated_max_usable_lr:.2g}", failing]


def table_lines():
    for curve in curves_in("proxies.csv"):
        assert curve.beats_bigram and len(curve.best_runs) == 2 and curve.best_is_inside
        line = f"{names(curve)[0]}, qk_norm={curve.example.settings['model.qk_norm']}"
        measures = [measured(each, line) for each in ("attention_logit_max", "residual_max")]
        yield f"| {' | '.join([*names(curve), *loss_and_limits(curve), *measures])} |"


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
    curves = curves_in("on_gpus.csv")
    assert len(curves) == 6
    for curve in curves:
        cells = names(curve) + (loss_and_limits(curve) if len(curve.runs) > 1 else ["-"] * 3)
        (run,) = curve.runs[0.001].values()
        cells.append(f"{run.score:.2f}" if run.score < run.bigram_loss else "collapsed")
        for name in ("attention_logit_max", "residual_max"):
            cells.append("-" if cells[1] == "yes" else rounded(measures[run.placement][name]))
        assert f"| {' | '.join(cells)} |" in findings


def first_to_last_block(name, line):
    first, *_, last = (row["mean"] for row in rows_in(f"{name}.csv") if row["line"] == line)
    return f"{rounded(first)} → {rounded(last)}"


def test_the_table_of_the_real_models_blocks():
    findings = (ROOT / "docs/results/findings.md").read_text()
    plain = {curve.example.placement: curve for curve in curves_in("on_gpus.csv") if names(curve)[1] == "no"}
    starts = read_first_steps("102m")
    assert len(starts) == 4
    for start in starts:
        name = FULL_NAMES[start.placement]
        measures = [first_to_last_block(each, name) for each in ("real_grad_norm", "real_residual_rms")]
        assert f"| {' | '.join([name, *measures])} | `{start.verdict}` |" in findings
        assert (start.verdict == "failed") == plain[start.placement].fails_at(start.lr)


def control_lines():
    """A line of the findings for each control and placement: the mean losses without and with the control."""
    plain = {(*names(curve),): curve for curve in curves_in("proxies.csv")}
    for curve in curves_in("controls.csv"):
        cells = [f"{mean_loss(plain[*names(curve)], lr)} → {mean_loss(curve, lr)}" for lr in sorted(curve.runs)]
        yield f"| {' | '.join([names(curve)[0], *cells])} |"


def mean_loss(curve, lr):
    runs = curve.runs.get(lr, {}).values()
    if not runs:
        return "-"
    assert len(runs) == 2
    return f"{fmean(run.score for run in runs):.2f}" if all(run.has_learned for run in runs) else "fails"


def test_the_tables_of_the_controls():
    lines = set(control_lines())
    assert len(lines) == 9 and lines <= set((ROOT / "docs/results/findings.md").read_text().splitlines())
    assert len(rows_in("controls.csv")) == len(load_study(FOLDER / "controls.yaml").cells)
