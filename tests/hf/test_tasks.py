"""Benchmark tasks, against each answer scored alone in transformers."""

import gzip
import json
import math
import random

import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from normlab.cli import main
from normlab.data.tasks import open_task, read_questions
from normlab.data.tokenizer import ByteTokenizer
from normlab.hf import task_scores
from normlab.hf.task_scores import score_requests, scorer_of, task_score
from tests.hf.models import shaken_model
from tests.support import column, sentences
from tests.training.test_resume import snapshot


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def pairs(count):
    good = sentences(random.Random(1), count).splitlines()
    return [{"sentence_good": each[:15], "sentence_bad": each[:15][::-1]} for each in good]


def evaluated(capsys, model, *paths):
    capsys.readouterr()
    assert main(["eval", str(model), "--tasks", *map(str, paths), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["tasks"]


def test_scores_equal_each_answer_alone_in_transformers(trained, tmp_path, capsys, monkeypatch):
    assert main(["export", str(trained.path), "--out", str(tmp_path / "out")]) == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")

    def scored(context, continuation):
        whole = tokenizer(f"{context} {continuation}").input_ids
        count = len(whole) - len(tokenizer(context).input_ids)
        ids = torch.tensor([[tokenizer.eos_token_id, *whole[-16:]]])
        log_p = model(ids[:, :-1]).logits[0, -count:].log_softmax(-1)
        return -log_p[range(count), ids[0, -count:]].sum().item(), torch.equal(log_p.argmax(1), ids[0, -count:])

    rng = random.Random(0)
    lines = [sentences(rng, rng.randint(1, 3)).rsplit(" ", 1) for _ in range(40)]
    others = ["paints", "owner", "the"]
    rows = [
        {"query": start, "choices": [*others[: 1 + n % 3], end], "gold": 1 + n % 3}
        for n, (start, end) in enumerate(lines)
    ]
    choice = write_rows(tmp_path / "choice.jsonl", rows)
    last_word = write_rows(tmp_path / "last.jsonl", [{"context": start, "continuation": end} for start, end in lines])
    monkeypatch.setattr(task_scores, "BATCH_TOKENS", 100)
    found = evaluated(capsys, trained.path, choice, last_word)

    losses = [[scored(row["query"], each)[0] for each in row["choices"]] for row in rows]
    bits = sum(each[-1] for each in losses) / math.log(2) / sum(len(f" {end}") for _, end in lines)
    assert found["choice"]["accuracy"] == pytest.approx(sum(min(each) == each[-1] for each in losses) / 40)
    assert found["last"]["accuracy"] == pytest.approx(sum(scored(*line)[1] for line in lines) / 40)
    assert [found[name]["bits_per_byte"] for name in found] == pytest.approx([bits, bits], rel=1e-4)
    assert found["choice"]["questions"] == 40 and 0 < found["last"]["accuracy"] < 1


def test_a_model_that_tells_nothing_apart_is_at_chance(tmp_path):
    model, tokenizer = shaken_model()
    model.head.weight.data.zero_()
    path = write_rows(tmp_path / "a.jsonl", [{"sentence_good": "ab", "sentence_bad": "ba"}] * 100)
    task = open_task("a", str(path), tokenizer, None, 24)
    score = task_score(task, score_requests(task, scorer_of(model, None)))
    assert (score["accuracy"], score["above_chance"]) == (0.5, False)
    assert score["bits_per_byte"] == pytest.approx(math.log2(257))


def small_batches():
    task_scores.BATCH_TOKENS = 40


def test_a_run_scores_alike_on_any_ranks_and_shows_it_everywhere(runs, tmp_path, capsys):
    task = write_rows(tmp_path / "order.jsonl", pairs(60))
    blind = write_rows(tmp_path / "blind.jsonl", [{"query": "a", "choices": ["x", "x"], "gold": 0}])
    settings = [f"train.tasks.order={task}", f"train.tasks.blind={blind}", "train.steps=30", "train.eval_every=15"]
    settings += ["train.document_mask=true", "monitor.sample_tokens=0"]
    run = runs.train(*settings, "train.zero_stage=3", ranks=2, patch=small_batches)
    alone = evaluated(capsys, run.path, task)["order"]
    assert run.summary().tasks["order"] == pytest.approx(alone, rel=1e-5) and alone["above_chance"]
    assert [
        each.step for each in EventAccumulator(str(run.tensorboard_path)).Reload().Scalars("tasks/order_accuracy")
    ] == [15, 30]
    assert column(run, "task_order_bits_per_byte")[-1] == pytest.approx(alone["bits_per_byte"], rel=1e-5)
    assert main(["compare", str(run.path), "--out", str(tmp_path / "report")]) == 0
    for text in (capsys.readouterr().out, (tmp_path / "report/report.html").read_text()):
        assert "50.0% (no better than chance)" in text and f"{alone['accuracy']:.1%}" in text


def test_every_form_gives_the_same_question(tmp_path):
    rows = [{"query": "Who?", "choices": ["a cat", " a dog"], "gold": 1}]
    expected = read_questions(write_rows(tmp_path / "plain.jsonl", rows))[0]
    assert (expected.choices, expected.gold) == ([("Who?", " a cat"), ("Who?", " a dog")], 1)

    requests = [
        {"request": each._asdict(), "idx": n, "doc_id": 7, "label": 1} for n, each in enumerate(expected.choices)
    ]
    (tmp_path / "olmo").mkdir()
    (tmp_path / "olmo/config.json").write_text("{}")
    (tmp_path / "olmo/requests.jsonl.gz").write_bytes(gzip.compress(write_rows(tmp_path / "r", requests).read_bytes()))
    (tmp_path / "windows.JSONL").write_text(f"\r\n{json.dumps(rows[0]).replace('query', 'Query')}\r\n\r\n", "utf-16")
    for name in ("olmo", "windows.JSONL"):
        assert [(each.choices, each.gold) for each in read_questions(tmp_path / name)] == [(expected.choices, 1)]


def test_a_long_context_loses_its_start_and_keeps_the_start_token(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"context": "abcdef", "continuation": "g"}])
    assert open_task("a", str(path), ByteTokenizer(), None, 4).requests == [[((256, *b"ef g"), 2)]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"query": "a", "choices": ["b", "c"], "gold": 2}', "gold is 2"),
        ('{"query": "a", "choices": ["b", "c"], "gold": true}', "gold is true"),
        ('{"query": "a", "choices": "bc", "gold": 0}', "choices is not a list"),
        ('{"sentence_good": "a"}', "sentence_bad is missing"),
        ('{"sentence_good": "", "sentence_bad": "a"}', "a choice or continuation is empty"),
        ('{"context": "a", "continuation": "far too long for this context"}', "an answer has 34 tokens"),
        ('{"text": "a"}', "this is no question"),
        ('{"query": "a", ', "not a JSON object"),
    ],
)
def test_a_bad_row_is_named_before_training(tiny, tmp_path, capsys, line, message):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(pairs(1)[0])}\n\n{line}\n")
    assert main(["train", "--config", str(tiny), f"out_dir={tmp_path}/run", f"train.tasks.a={tmp_path}/a.jsonl"]) == 2
    assert f"a.jsonl, line 3: {message}" in capsys.readouterr().err and not snapshot(tmp_path / "run")
