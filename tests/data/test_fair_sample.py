"""A capped corpus is a fair sample of its source, and held-out text is neither trained on nor mixed into a score."""

import json
import shutil

import numpy as np
import pytest

from normlab.cli import main
from tests.data.corpora import documents, prepared, write_json_lines


def test_a_cap_takes_files_from_all_over_the_source_and_the_same_after_a_move(tmp_path):
    for year in range(12):
        (tmp_path / f"crawl/{2000 + year}").mkdir(parents=True)
        for part in range(10):
            write_json_lines(
                tmp_path / f"crawl/{2000 + year}/{part}.jsonl", [f"{year} {part} {n:30}" for n in range(9)]
            )
    corpus = prepared(tmp_path / "crawl", max_tokens=8000)
    years = [int(text.split()[0]) for text in documents(corpus, "train")]
    assert len(set(years)) >= 9 and np.mean(years) == pytest.approx(5.5, abs=1.5)
    assert prepared(shutil.move(tmp_path / "crawl", tmp_path / "moved"), max_tokens=8000).sha256 == corpus.sha256


@pytest.mark.parametrize("held_out", [["valid.jsonl", "test.jsonl"], ["test.jsonl"], ["test"]])
def test_held_out_names_count_beside_builtin(tmp_path, held_out):
    (tmp_path / "test").mkdir()
    for name in ("valid.jsonl", "test.jsonl", "test/a.jsonl", "test/b.jsonl"):
        write_json_lines(tmp_path / name, [f"unseen {number}" for number in range(3000)])
    corpus = prepared(["builtin", *(tmp_path / name for name in held_out)], max_tokens=100_000)
    assert not any(text.startswith("unseen") for text in documents(corpus, "train"))


def test_a_test_file_beside_a_prepared_folder_is_refused(runs, corpus, capsys):
    test = write_json_lines(runs.folder / "test.jsonl", ["unseen text"] * 50)
    assert main(["train", *runs.arguments(f"data.source=[{prepared(corpus).folder},{test}]")]) == 2
    assert "test.jsonl is named as held-out text" in capsys.readouterr().err


def test_eval_on_a_runs_own_corpus_scores_its_held_out_part(runs, corpus, tmp_path, monkeypatch, capsys):
    def scored(model, *flags):
        assert main(["eval", str(model), "--json", "--data", *map(str, flags)]) == 0
        return json.loads(capsys.readouterr().out)

    trained = runs.train("train.eval_tokens=1e5")
    copy = shutil.copy(corpus, tmp_path / "renamed.txt")
    assert main(["export", str(trained.path), "--out", str(tmp_path / "export")]) == 0
    capsys.readouterr()
    for model in (trained.path, tmp_path / "export"):
        assert scored(model, copy)["loss"] == pytest.approx(trained.summary().val_loss, rel=1e-4)
    assert scored(trained.path, copy, "--all-text")["tokens"] > 9 * scored(trained.path, copy)["tokens"]
    monkeypatch.setenv("NORMLAB_CACHE", str(tmp_path / "empty cache"))
    assert scored(trained.path, corpus)["loss"] == pytest.approx(trained.summary().val_loss, rel=1e-4)
