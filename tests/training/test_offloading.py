"""The optimizer in host memory. test_gpu.py has the faults that need a second device."""

import numpy as np
import pytest

from tests.support import column, plain_loop
from tests.training.faults import copy_gradients_to_the_host_late

OFFLOADED = ["deepspeed.zero_optimization.offload_optimizer.device=cpu", "monitor.sample_tokens=0"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_gradient_is_read_only_once_its_copies_have_landed(runs, precision):
    settings = [*OFFLOADED, f"train.precision={precision}", "train.steps=2"]
    run = runs.train(*settings, ranks=2, patch=copy_gradients_to_the_host_late)
    rows, _ = plain_loop(run.config())
    np.testing.assert_allclose(column(run, "layer_grad_norm"), [row["layer_grad_norm"] for row in rows], rtol=0.03)
