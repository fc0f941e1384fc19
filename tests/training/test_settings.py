"""A setting is obeyed or refused, and a run keeps what `auto` meant when it began."""

import json
import shutil

import pytest
import torch
import transformers

import normlab
from normlab.cli import main
from normlab.runs.folder import RunFolder
from tests.hf.models import exported, shaken_model
from tests.hf.test_imported_conventions import CHAT, llama_folder
from tests.support import BIN, ROOT, column, shell


def test_new_rotary_settings_are_obeyed_and_another_shape_is_refused(runs, trained, capsys):
    start = [f"train.weights_from={trained.path}", "train.steps=2"]
    same, stretched = runs.train(*start), runs.train(*start, "model.rope_theta=3")
    assert stretched.config().model.rope_theta == 3 and stretched.config().model.placement == "peri"
    assert column(stretched, "loss")[0] != pytest.approx(column(same, "loss")[0], abs=1e-3)
    assert main(["train", *runs.arguments(*start, "model.qk_norm=head")]) == 2
    assert "model.qk_norm is none, not head" in capsys.readouterr().err


def test_another_precision_on_a_finished_run_is_refused(runs, capsys):
    runs.train("train.steps=2", name="run")
    assert main(["train", *runs.arguments("train.steps=2", "train.precision=bf16")]) == 2
    assert "train.precision was fp32" in capsys.readouterr().err


def test_a_run_keeps_what_auto_meant(runs):
    constant = ["schedule.name=constant"]
    runs.train(*constant, "train.steps=2", "train.precision=bf16", "data.max_tokens=9000", name="run")
    automatic = ["train.precision=auto", "schedule.warmup_steps=auto", "data.max_tokens=auto"]
    run = runs.train(*constant, "train.steps=4", *automatic, name="run")
    config = run.config()
    assert (run.summary()["precision"], config.schedule.warmup_steps, config.data.max_tokens) == ("bf16", 0, 9000)


@pytest.mark.slow
def test_a_study_has_one_precision_wherever_its_runs_are_made(tiny, tmp_path):
    (tmp_path / "study.yaml").write_text(f"base: {tiny}")
    table = tmp_path / "runs.csv"
    command = ["sweep", f"--config={tmp_path}/study.yaml", f"--table={table}", "train.steps=2", "train.precision=auto"]
    assert main([*command, f"--out={tmp_path}/a"]) == 0
    table.write_text(table.read_text().replace("fp32", "bf16"))  # as another machine would have chosen
    assert main([*command, f"--out={tmp_path}/b", "seeds=[0,1]"]) == 0
    assert [RunFolder(run).summary()["precision"] for run in tmp_path.glob("b/runs/*")] == ["bf16"]


def test_a_sweep_stays_on_the_checkpoint_that_its_parent_had(runs, tmp_path, capsys):
    parent = runs.train("schedule.name=constant", name="parent")
    (tmp_path / "study.yaml").write_text(f"base: {runs.config}")
    command = ["sweep", f"--config={tmp_path}/study.yaml", f"--out={tmp_path}/sweep", "train.steps=2"]
    command.append(f"train.weights_from={parent.path}")
    assert main([*command, "grid.optim.lr=[1e-3]"]) == 0
    runs.train("schedule.name=constant", "train.steps=30", name="parent")
    assert main([*command, "grid.optim.lr=[1e-3,1e-6]"]) == 0
    first, second = (column(RunFolder(run), "loss")[0] for run in tmp_path.glob("sweep/runs/*"))
    assert first == second
    shutil.rmtree(parent.path)
    runs.train("schedule.name=constant", "train.seed=1", name="parent")
    assert main([*command, "grid.optim.lr=[1e-3,1e-4]"]) == 2 and "has changed since" in capsys.readouterr().err


def test_a_branch_keeps_its_validation_set_or_begins_a_new_series(runs, corpus, tmp_path):
    other = tmp_path / "other.txt"
    other.write_text("".join(f"{number * 7919 % 1000} " for number in range(5000)))
    mixture = [f"data.source=[{corpus},{other}]", "data.tokenizer=byte", "schedule.name=constant"]
    parent = runs.train(*mixture, "data.weights=[1,1]")
    frozen = [f"train.start_from={parent.path}", "train.steps=11", "optim.lr=1e-12"]
    reweighted = runs.train(*mixture, *frozen, "data.weights=[9,1]")
    before, after = column(reweighted, "val_loss")
    assert after == pytest.approx(before, abs=1e-5)
    moved = runs.train(*mixture, *frozen, f"data.source={other}")
    assert column(moved, "val_loss_parent") == [before] and len(column(moved, "val_loss")) == 1
    stopped = runs.train(*mixture, *frozen, "train.steps=99", "train.max_minutes=1e-9", status=75)
    assert stopped.summary()["val_loss"] is None


def test_an_export_has_the_tokenizer_that_the_user_brought(runs, corpus, tmp_path):
    brought = llama_folder(tmp_path / "llama", corpus)
    assert main(["prepare", str(corpus), f"--tokenizer={brought}", f"--out={tmp_path}/tokens"]) == 0
    run = runs.train(f"data.source={tmp_path}/tokens", "train.steps=2")
    assert main(["export", str(run.path), f"--out={tmp_path}/export"]) == 0
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(path) for path in (tmp_path / "export", brought))
    prompt = theirs.apply_chat_template(CHAT, tokenize=False)
    assert ours.apply_chat_template(CHAT, tokenize=False) == prompt
    assert ours(prompt).input_ids == theirs(prompt, add_special_tokens=False).input_ids


def test_windows_begin_with_the_start_token_as_in_eval(runs, corpus, tmp_path, capsys):
    brought = llama_folder(tmp_path / "llama", corpus)
    assert main(["prepare", str(corpus), f"--tokenizer={brought}", f"--out={tmp_path}/tokens"]) == 0
    start = [f"train.weights_from={brought}", f"data.source={tmp_path}/tokens", "train.eval_tokens=100000"]
    run = runs.train(*start, "train.steps=30", "optim.weight_decay=0")
    before, after = (normlab.load(path)[0].embed.weight[0] for path in (brought, run.path))
    assert not torch.equal(before, after)
    capsys.readouterr()
    assert main(["eval", str(run.path), "--data", f"{tmp_path}/tokens", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(run.summary()["val_loss"], abs=0.03)


@pytest.mark.parametrize(
    "settings",
    [
        {"placement": "peri", "tie_embeddings": True},
        {"placement": "deepnorm", "norm": "layernorm", "position": "learned", "mlp": "gelu"},
        {"placement": "scaled", "mup": True, "mup_base_width": 8},
    ],
)
def test_an_export_loads_as_the_model_that_was_trained(tmp_path, settings):
    model, tokenizer = shaken_model(**settings)
    assert not exported(model, tokenizer, tmp_path)[1].startswith("Normlab")
    loaded, _ = normlab.load(tmp_path)
    assert loaded.config.placement == settings["placement"]
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_a_released_export_does_not_pass_for_the_trained_model(runs, tmp_path, capsys):
    export = ROOT / "tests/fixtures/v1/export-stock"
    for command in (
        ["probe", f"--model={export}", f"--out={tmp_path}/probe"],
        ["train", *runs.arguments(f"train.weights_from={export}")],
    ):
        assert main(command) == 2 and "peri model rewritten as a plain sandwich" in capsys.readouterr().err
    runs.train(f"train.weights_from={export}", "model.placement=sandwich", "train.steps=1")


def test_resuming_rewrites_nothing_that_it_has(runs):
    run = runs.train("schedule.name=constant", name="run")
    (events,) = run.tensorboard_path.iterdir()
    before = run.metrics_path.stat().st_ino, events.stat().st_ino
    runs.train("schedule.name=constant", "train.steps=12", name="run")
    (events,) = run.tensorboard_path.iterdir()
    assert (run.metrics_path.stat().st_ino, events.stat().st_ino) == before


def test_a_deepspeed_key_that_cannot_be_obeyed_is_named(runs, tmp_path, capfd):
    for key, section in {"compile": {"backend": "inductor", "disable": False}, "zero_optimisation": {}}.items():
        (tmp_path / "ds.json").write_text(json.dumps({key: section}))
        done = shell(BIN / "normlab", "train", *runs.arguments(f"--deepspeed_config={tmp_path}/ds.json"))
        assert done.returncode == 2 and key in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("command", "wanted", "unwanted"),
    [
        ("train --config=pre_rmsnorm model.n_layer=10000 model.d_model=1048576", "too many", "Traceback"),
        ("train --config=pre_rmsnorm model.n_experts=8", "docs/reference/config.md", "Did you mean"),
        ("train --config=pre_rmsnorm schedule.warmup=8", "Did you mean schedule.warmup_steps?", "Traceback"),
        ("train --config=pre_rmsnorm schedule.rewarmup_steps=8", "train.start_from", "Traceback"),
        ("serve", "Choose from", "Did you mean"),
    ],
)
def test_a_refusal(tmp_path, monkeypatch, capsys, command, wanted, unwanted):
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) == 2
    message = capsys.readouterr().err
    assert wanted in message and unwanted not in message


def test_a_closed_pipe_is_silent(trained):
    assert shell("bash", "-c", f"{BIN}/normlab status {trained.path} | true").stderr == ""
