import pytest

from normlab.cli import main

HUGE = str(10**12)
MANY = ",".join(map(str, range(1, 102)))


@pytest.mark.parametrize(
    ("command", "word"),
    [
        (f"sweep --config=quickstart --jobs={HUGE}", "--jobs"),
        (f"sweep --config=quickstart ranks={HUGE} --slurm", "65536"),
        ("sweep --config=quickstart ranks=1024", "a CPU takes 256"),
        (f"sweep --config=quickstart exclude=[{'{},' * 1001}]", "limit is 1,000"),
        (f"probe --config=pre_rmsnorm --depths={MANY} --seeds={MANY}", "limit is 10,000"),
        ("probe --config=pre_rmsnorm --seeds=-1", "--seeds"),
        (f"plan --config=gpt_7b --gpus={HUGE}", "--gpus"),
    ],
    ids=lambda value: value[:40],
)
def test_a_size_past_its_limit_is_refused_before_anything_is_written(tmp_path, capsys, command, word):
    out = [] if command.startswith("plan") else [f"--out={tmp_path / 'out'}"]
    assert main([*command.split(), *out]) == 2
    assert word in capsys.readouterr().err.replace("65,536", "65536") and not (tmp_path / "out").exists()
