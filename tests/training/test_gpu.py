"""The CUDA path. `make gpu` runs these, and then the benchmark."""

import importlib.util

import numpy as np
import pytest
import torch

from normlab.runs.folder import RunFolder
from tests.support import BIN, ROOT, column, free_port, plain_loop, shell

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
SHAPE = ["model.d_model=128", "model.n_head=4", "model.n_kv_head=2", "model.d_ff=256", "optim.lr=1e-3"]
OFFLOAD = "deepspeed.zero_optimization.offload_{}.device=cpu"


def on_gpus(runs, *overrides, name="run"):
    ranks = min(torch.cuda.device_count(), 2)
    arguments = runs.arguments(*SHAPE, "train.micro_batch_size=2", "train.compile=false", *overrides, name=name)
    done = shell(BIN / "deepspeed", "--num_gpus", ranks, "--master_port", free_port(), ROOT / "train.py", *arguments)
    assert done.returncode == 0, done.stderr
    run = RunFolder(runs.folder / name)
    assert run.summary()["device"] == "cuda"
    return run


def assert_near_the_cpu(run, tolerance):
    rows, _ = plain_loop(run.config())
    np.testing.assert_allclose(column(run, "loss"), [row["loss"] for row in rows], atol=tolerance, rtol=0)
    np.testing.assert_allclose(column(run, "layer_grad_norm")[0], rows[0]["layer_grad_norm"], rtol=10 * tolerance)


@pytest.mark.parametrize(
    "layout",
    [
        *([f"train.zero_stage={stage}"] for stage in range(4)),
        ["train.zero_stage=2", OFFLOAD.format("optimizer")],
        ["train.zero_stage=3", OFFLOAD.format("optimizer"), OFFLOAD.format("param")],
    ],
)
def test_fp32_equals_plain_pytorch_on_a_cpu(runs, layout):
    assert_near_the_cpu(on_gpus(runs, "train.tf32=false", *layout), 1e-4)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("compiled", ["false", "true"])
def test_sixteen_bits_run_on_a_flash_kernel(runs, precision, compiled):
    settings = [f"train.precision={precision}", f"train.compile={compiled}", "train.loss_scale=256"]
    run = on_gpus(runs, *settings, "train.flash_attn=false")
    assert run.summary()["attention_kernel"] in ("flash_cuda", "flash_cudnn")
    assert_near_the_cpu(run, 2e-2)


def test_cuda_graphs_on_one_gpu(runs):
    assert_near_the_cpu(runs.train(*SHAPE, "train.compile=true", "train.precision=bf16"), 2e-2)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_bf16_weights_compiled_in_the_sharded_stages(runs, stage):
    settings = ["train.precision=bf16", "train.exchange_precision=bf16", "train.compile=true"]
    assert_near_the_cpu(on_gpus(runs, *settings, f"train.zero_stage={stage}"), 2e-2)


@pytest.mark.parametrize("kernel", ["flash_varlen", "flash_attn"])
def test_documents_on_a_variable_length_kernel_equal_a_mask(runs, tmp_path, kernel):
    if kernel == "flash_attn" and not importlib.util.find_spec("flash_attn"):
        pytest.skip("needs flash-attn")
    (tmp_path / "short.jsonl").write_text("".join(f'{{"text": "cat {number}"}}\n' for number in range(2000)))
    settings = [f"data.source={tmp_path / 'short.jsonl'}", "train.document_mask=true"]
    flash = on_gpus(runs, *settings, "train.precision=bf16", f"train.flash_attn={kernel == 'flash_attn'}".lower())
    assert flash.summary()["attention_kernel"] == kernel
    np.testing.assert_allclose(column(flash, "loss"), column(on_gpus(runs, *settings, name="mask"), "loss"), atol=2e-2)


def test_muon_resumes_in_another_stage(runs):
    settings = ["optim.name=muon", "schedule.name=constant", "train.tf32=false"]
    on_gpus(runs, *settings, "train.zero_stage=1", "train.steps=5")
    resumed, unbroken = on_gpus(runs, *settings, "train.zero_stage=3"), on_gpus(runs, *settings, name="unbroken")
    np.testing.assert_allclose(column(resumed, "loss"), column(unbroken, "loss"), atol=1e-4, rtol=0)
