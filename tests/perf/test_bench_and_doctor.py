import json

import pytest

from normlab.cli import main
from normlab.perf.doctor import install


@pytest.mark.slow
def test_bench_times_both_loops_and_each_change(tiny, capsys):
    assert main(["bench", "--config", str(tiny), "--only=transformers,norm", "--seconds=0", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    ours, theirs = result["normlab"], result["transformers"]
    assert theirs["architecture"] == "LlamaForCausalLM"
    assert result["speedup"] == pytest.approx(ours["tokens_per_s"] / theirs["tokens_per_s"])
    assert ours["tokens_per_s"] * ours["step_s"] == pytest.approx(8 * 16) and 0 < ours["share_of_peak"] < 1
    assert [(cost["value"], cost["step_time_ratio"] > 0) for cost in result["costs"]] == [("layernorm", True)]


@pytest.mark.slow
def test_doctor_passes_here(capsys):
    assert main(["doctor"]) == 0, capsys.readouterr().out
    assert "2 cpu ranks trained" in capsys.readouterr().out


def test_doctor_names_the_cure(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NORMLAB_CACHE", str(tmp_path / "file/cache"))
    monkeypatch.setattr(install.metadata, "requires", lambda _: ["torch>=99"])
    monkeypatch.delitem(install.CHECKS, "Two ranks")
    assert main(["doctor"]) == 2
    said = capsys.readouterr().out
    assert "pip install 'torch>=99'" in said and "Set NORMLAB_CACHE" in said and "ok      Attention kernel" in said
