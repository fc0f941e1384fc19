import numpy as np
import pytest

from normlab.cli import main
from tests.support import strict_json


def test_a_probe_is_step_1_of_the_run(runs):
    grid = ["--placements", "pre,post", "--depths", "3,12", "--seeds", "1", "--out", str(runs.folder / "probe")]
    assert main(["probe", "--config", str(runs.config), *grid]) == 0
    probe = strict_json((runs.folder / "probe/probe.json").read_text())
    rows = {(row["placement"], row["n_layer"]): row for row in probe["rows"]}
    step = next(runs.train("model.placement=post", "train.seed=1", "train.steps=1").metrics())
    for key in ("layer_grad_norm", "layer_residual_rms", "layer_token_similarity"):
        assert rows["post", 3][key] == pytest.approx(step[key], rel=1e-4)
    shallow, deep = (rows["pre", depth]["layer_residual_rms"] for depth in (3, 12))
    assert probe["fits"][0]["residual_rms_growth"] == pytest.approx(np.log(deep[-1] / deep[0]) / 12)
    assert probe["fits"][0]["residual_rms_depth_exponent"] == pytest.approx(np.log(deep[-1] / shallow[-1]) / np.log(4))
    assert len(list((runs.folder / "probe").glob("*.svg"))) == 6
