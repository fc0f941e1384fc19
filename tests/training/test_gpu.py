"""The CUDA path. `make gpu` runs these on real GPUs, and `make gpu-sim` on a mock."""

import importlib.util
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend

from normlab.runs.folder import RunFolder
from normlab.training import trainer
from normlab.training.fp8 import Fp8Linear
from normlab.util.devices import is_native
from tests.support import ROOT, column, free_port, plain_loop, shell, spoil_steps, stored_tensors
from tests.training.faults import write_in_the_background_until

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
SHAPE = ["model.n_layer=2", "model.d_model=128", "model.n_head=4", "model.n_kv_head=2", "model.d_ff=256"]
SHAPE += ["optim.lr=1e-3", "train.steps=4", "train.eval_tokens=200"]
ACCUMULATING = ["train.micro_batch_size=2"]
BF16_COMPILED = ["train.precision=bf16", "train.compile=true"]
OFFLOAD = "deepspeed.zero_optimization.offload_{}.device=cpu"


def most_ranks():
    return min(torch.cuda.device_count(), 2)


def on_gpus(runs, *overrides, name=None, patch=None):
    run = runs.train(*SHAPE, *ACCUMULATING, *overrides, name=name, ranks=most_ranks(), patch=patch)
    assert run.summary()["device"] == "cuda"
    return run


def assert_near_the_cpu(run, tolerance):
    rows, _ = plain_loop(run.config())
    np.testing.assert_allclose(column(run, "loss"), [row["loss"] for row in rows], atol=tolerance, rtol=0)
    for key in ("grad_norm", "layer_grad_norm"):
        np.testing.assert_allclose(column(run, key)[:2], [row[key] for row in rows[:2]], rtol=3 * tolerance)


def note_graph_breaks():
    from torch._dynamo.utils import counters

    trainer.AFTER_STEP.append(lambda _, row: row.update(graph_breaks=len(counters["graph_break"])))


def test_the_launcher_trains_in_bf16_compiled_on_a_flash_kernel(runs):
    arguments = runs.arguments(*SHAPE, "train.precision=auto", "train.compile=auto")
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--num_gpus", most_ranks()]
    done = shell(*launcher, "--master_port", free_port(), ROOT / "train.py", *arguments)
    assert done.returncode == 0, done.stderr
    assert "bf16, compiled" in done.stderr and "Attention kernel: flash" in done.stderr
    assert_near_the_cpu(RunFolder(runs.folder / "run"), 2e-2)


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
    assert_near_the_cpu(runs.train(*SHAPE, *BF16_COMPILED), 2e-2)


def test_cuda_graphs_keep_their_kernels_name_through_a_recovery(runs):
    settings = [*SHAPE, *BF16_COMPILED, "train.steps=30", "train.recover=true", "checkpoint.every=5"]
    run = runs.train(*settings, patch=partial(spoil_steps, range(8, 18)))
    assert run.summary()["recoveries"] and run.summary()["attention_kernel"].startswith("flash")


@pytest.mark.parametrize(
    "layout",
    [
        ["train.zero_stage=1", "train.exchange_precision=bf16"],
        ["train.zero_stage=2", "train.activation_checkpointing=true"],
        ["train.zero_stage=2", "deepspeed.zero_optimization.reduce_bucket_size=20000"],  # less than an MLP's matrix
        ["train.zero_stage=3"],
    ],
)
def test_bf16_weights_compiled_in_the_sharded_stages(runs, layout):
    run = on_gpus(runs, *BF16_COMPILED, *layout, patch=note_graph_breaks)
    assert column(run, "graph_breaks")[-1] == 0
    assert_near_the_cpu(run, 2e-2)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_scalar_parameter_leaves_the_matrices_aligned_for_compiled_blocks(runs, stage):
    plugin = [f"plugins=[{ROOT / 'examples/my_ideas.py'}]", "model.norm=tanh", "model.placement=post"]
    run = on_gpus(runs, *plugin, *BF16_COMPILED, f"train.zero_stage={stage}")
    eager = on_gpus(runs, *plugin, "train.tf32=false")
    np.testing.assert_allclose(column(run, "loss"), column(eager, "loss"), atol=2e-2)


@pytest.fixture
def documents(tmp_path):
    (tmp_path / "short.jsonl").write_text("".join(f'{{"text": "cat {number}"}}\n' for number in range(2000)))
    return [f"data.source={tmp_path / 'short.jsonl'}", "train.document_mask=true"]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kernel", ["flash_varlen", "flash_attn"])
def test_documents_on_a_variable_length_kernel_equal_a_mask(runs, documents, kernel, compiled):
    if kernel == "flash_attn" and not importlib.util.find_spec("flash_attn"):
        pytest.skip("needs flash-attn")
    settings = [f"train.flash_attn={kernel == 'flash_attn'}".lower(), f"train.compile={compiled}".lower()]
    flash = on_gpus(runs, *documents, "train.precision=bf16", *settings)
    assert flash.summary()["attention_kernel"] == kernel
    np.testing.assert_allclose(column(flash, "loss"), column(on_gpus(runs, *documents), "loss"), atol=2e-2)


WINDOWS = ["model.sliding_window=4", "model.global_every=2", "model.local_rope_theta=50"]


@pytest.mark.parametrize("compiled", ["false", "true"])
def test_a_window_runs_on_a_flash_kernel(runs, compiled):
    run = on_gpus(runs, *WINDOWS, "train.precision=bf16", f"train.compile={compiled}", "train.flash_attn=false")
    assert run.summary()["attention_kernel"] in ("flash_varlen+flash_cudnn", "flash_cuda+flash_varlen")
    assert_near_the_cpu(run, 2e-2)


SOFT_CAP = [*WINDOWS, "model.attention_softcap=0.5", "train.precision=bf16"]


@pytest.mark.parametrize(("kernel", "compiled"), [("math", False), ("flash_flex", True), ("flash_attn", True)])
def test_a_soft_cap_names_its_kernel(runs, kernel, compiled):
    if kernel == "flash_attn" and not importlib.util.find_spec("flash_attn"):
        pytest.skip("needs flash-attn")
    choice = [f"train.flash_attn={kernel == 'flash_attn'}".lower(), f"train.compile={compiled}".lower()]
    run = on_gpus(runs, *SOFT_CAP, *choice, "train.zero_stage=1", patch=note_graph_breaks)
    assert (run.summary()["attention_kernel"], column(run, "graph_breaks")[-1]) == (kernel, 0)
    assert_near_the_cpu(run, 2e-2)


def test_flex_attention_stays_inside_documents_and_windows(runs, documents):
    settings = [*SOFT_CAP, *documents, "train.flash_attn=false", "model.seq_len=160", "model.sliding_window=6"]
    fused, written_out = (on_gpus(runs, *settings, f"train.compile={compiled}") for compiled in ("true", "false"))
    assert fused.summary()["attention_kernel"] == "flash_flex"
    for key in ("loss", "val_loss", "layer_grad_norm", "layer_residual_rms"):
        np.testing.assert_allclose(column(fused, key)[:2], column(written_out, key)[:2], rtol=2e-2)


@pytest.fixture
def gpu_with_fp8():
    if not is_native("fp8", torch.device("cuda")):
        pytest.skip("needs a GPU with FP8")


def test_fp8_products_equal_those_of_a_cpu(gpu_with_fp8):
    layer, x, grad = Fp8Linear(32, 48, bias=False), torch.randn(64, 32), torch.randn(64, 48)
    results = []
    for device in ("cpu", "cuda"):
        factors = x.to(device).requires_grad_(), layer.to(device).weight
        y = layer(factors[0])
        results.append([each.cpu() for each in (y, *torch.autograd.grad(y, factors, grad.to(device)))])
    torch.testing.assert_close(*results, atol=2e-2, rtol=0)  # the rounding itself moves them by ten times that


@pytest.mark.parametrize("layout", [[], *([f"train.zero_stage={stage}", *ACCUMULATING] for stage in (1, 3))], ids=str)
def test_fp8_compiled_without_a_graph_break(runs, gpu_with_fp8, layout):
    run = runs.train(*SHAPE, "train.precision=fp8", "train.compile=true", *layout, patch=note_graph_breaks)
    assert (run.summary()["precision"], column(run, "graph_breaks")[-1]) == ("fp8", 0)
    assert_near_the_cpu(run, 5e-2)


def note_memory():
    trainer.BEFORE_STEP.append(lambda state, _: setattr(state, "allocated", torch.cuda.memory_allocated()))
    trainer.AFTER_STEP.append(lambda state, row: row.update(allocated=state.allocated))


@pytest.mark.parametrize("stage", [1, 3])
def test_phases_and_tasks_with_a_window_in_documents(runs, documents, tmp_path, stage):
    (tmp_path / "task.jsonl").write_text('{"sentence_good": "cat 12", "sentence_bad": "c1t a2"}\n')
    phases = "train.phases=[{from_step: 3, model.rope_theta: 50}, {from_step: 5, model.seq_len: 32}]"
    settings = [*WINDOWS, *documents, phases, "train.steps=6", f"train.tasks.a={tmp_path / 'task.jsonl'}"]
    run = on_gpus(runs, *settings, *BF16_COMPILED, f"train.zero_stage={stage}", patch=note_memory)
    exact = on_gpus(runs, *settings, "train.tf32=false")
    for key in ("loss", "task_a_bits_per_byte"):
        np.testing.assert_allclose(column(run, key), column(exact, key), rtol=1e-2)
    allocated = column(run, "allocated")
    assert allocated[5] - allocated[1] < 2 * run.summary()["params"]  # no phase keeps the weights of the one before


def test_a_mask_never_goes_to_cudnn(runs, documents):
    run = on_gpus(runs, *documents, *BF16_COMPILED, "model.attention_dropout=0.1")
    assert run.summary()["attention_kernel"] == "efficient"


def note_lengths_on_cudnn():
    lengths = set()
    attend = torch.nn.functional.scaled_dot_product_attention

    def noting(q, k, v, *args, **kwargs):
        if SDPBackend(torch._fused_sdp_choice(q, k, v, *args, **kwargs)) == SDPBackend.CUDNN_ATTENTION:
            lengths.add(q.size(2))
        return attend(q, k, v, *args, **kwargs)

    torch.nn.functional.scaled_dot_product_attention = noting
    trainer.AFTER_STEP.append(lambda _, row: row.update(lengths=sorted(lengths)))


def test_the_text_sample_builds_no_cudnn_kernels(runs):
    run = on_gpus(runs, "train.precision=bf16", "train.eval_every=1", patch=note_lengths_on_cudnn)
    assert len(column(run, "sample")) == 4 and set(column(run, "lengths")[-1]) <= {run.config().model.seq_len}


def test_muon_resumes_in_another_stage(runs):
    settings = ["optim.name=muon", "schedule.name=constant", "train.tf32=false"]
    on_gpus(runs, *settings, "train.zero_stage=1", "train.steps=2", name="resumed")
    resumed, unbroken = on_gpus(runs, *settings, "train.zero_stage=3", name="resumed"), on_gpus(runs, *settings)
    np.testing.assert_allclose(column(resumed, "loss"), column(unbroken, "loss"), atol=1e-4, rtol=0)


def test_an_offloaded_checkpoint_in_the_background_holds_its_own_step(runs):
    settings = [*SHAPE, OFFLOAD.format("optimizer"), "checkpoint.every=2", "schedule.name=constant"]
    late = runs.train(*settings, patch=partial(write_in_the_background_until, 4, False))
    stopped = runs.train(*settings, "train.steps=2")
    torch.testing.assert_close(stored_tensors(late, 2), stored_tensors(stopped), atol=2e-4, rtol=0)  # a step is 1e-3


def test_offloaded_matrices_and_gains_on_the_gpu_may_have_the_same_settings(runs):
    settings = [OFFLOAD.format("optimizer"), "train.precision=bf16", "optim.weight_decay=0"]
    assert_near_the_cpu(on_gpus(runs, *settings), 2e-2)
