"""The commands at the top of the pages run as they are printed, from another folder."""

import html
import json
import os
import re

import pytest

from normlab.cli import main
from tests.support import BIN, ROOT, shell

TINY = (
    "extends: pre_rmsnorm\nmodel: {n_layer: 4, d_model: 32, seq_len: 16}\ndata: {source: my text.md, tokenizer: byte}\n"
)
TINY += "train: {steps: 200, eval_tokens: 512}\n"


def run_first_command(page, folder):
    command = html.unescape(re.search(r'<pre class="command">(.*?)</pre>', page.read_text())[1])
    done = shell("bash", "-c", command, cwd=folder, env=os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"})
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_the_advices_command_and_the_reports_train_what_the_page_names(tmp_path, monkeypatch):
    """One test, since the launcher's default port serves one job at a time."""
    work = tmp_path / "it's my work"
    work.mkdir()
    monkeypatch.chdir(work)
    (work / "my text.md").write_text((ROOT / "train.py").read_text() * 3)
    (work / "tiny.yaml").write_text(TINY)
    assert main(["advise", "--config=tiny.yaml", "--budget=1s", "--out=advice"]) == 0
    run_first_command(work / "advice/advice.html", tmp_path)
    advised = json.loads((work / "advice/advice.json").read_text())
    assert main(["compare", "advice/launch", "--out=report"]) == 0
    reported = json.loads((work / "report/report.json").read_text())["recommendation"]
    assert (reported["placement"], reported["lr"]) == (advised["placement"], advised["lr"])

    run_first_command(work / "report/report.html", tmp_path)
    first, again = (json.loads((work / run / "summary.json").read_text()) for run in ("advice/launch", "report/best"))
    assert again["val_loss"] == first["val_loss"]
