"""The proxies of published and shipped models have those models' blocks."""

import pytest

from normlab.configs.loading import load_config
from normlab.configs.study import load_study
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
