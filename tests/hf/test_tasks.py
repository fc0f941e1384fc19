"""Benchmark tasks, against each answer scored alone in transformers."""

import gzip
import json
import math
import random

import pandas as pd
import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from normlab.cli import main
from normlab.data.questions import read_questions
from normlab.data.tasks import open_task
from normlab.data.tokenizer import ByteTokenizer
from normlab.hf import task_scores
from normlab.hf.task_scores import score_requests, scorer_of, task_score
from normlab.util.errors import InputError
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
        ids = torch.tensor([whole[-17:]])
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
    by_length = [
        [loss / len(each) for loss, each in zip(own, row["choices"], strict=True)]
        for own, row in zip(losses, rows, strict=True)
    ]
    assert found["choice"]["accuracy_norm"] == pytest.approx(sum(min(each) == each[-1] for each in by_length) / 40)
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


def assert_same_score(score, expected):
    assert score["sha256"] == expected["sha256"]
    assert score | {"sha256": 0} == pytest.approx(expected | {"sha256": 0}, rel=1e-5)


def small_batches():
    task_scores.BATCH_TOKENS = 40


def test_a_run_scores_alike_on_any_ranks_and_shows_it_everywhere(runs, tmp_path, capsys):
    task = write_rows(tmp_path / "order.jsonl", pairs(60))
    blind = write_rows(tmp_path / "blind.jsonl", [{"query": "a", "choices": ["x", "x"], "gold": 0}])
    settings = [f"train.tasks.order={task}", f"train.tasks.blind={blind}", "train.steps=30", "train.eval_every=15"]
    settings += ["train.document_mask=true", "monitor.sample_tokens=0"]
    run = runs.train(*settings, "train.zero_stage=3", ranks=2, patch=small_batches)
    alone = evaluated(capsys, run.path, task)["order"]
    assert_same_score(run.summary().tasks["order"], alone)
    assert alone["above_chance"]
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
    assert open_task("a", str(path), ByteTokenizer(), 256, 4).requests == [[((256, *b"ef g"), 2)]]
    without_a_start_token = open_task("a", str(path), ByteTokenizer(), None, 4)
    assert without_a_start_token.requests == [[(tuple(b"def g"), 2)]]
    assert without_a_start_token.score(0, 0, 0)["cut_questions"] == 1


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
        ('{"query": "a", ', "not JSON"),
        ("[1]", "not a JSON object"),
        ('{"goal": "a", "sol1": "b", "sol2": "c", "label": -1}', "label holds no answer"),
    ],
)
def test_a_bad_row_is_named_before_training(tiny, tmp_path, capsys, line, message):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(pairs(1)[0])}\n\n{line}\n")
    assert main(["train", "--config", str(tiny), f"out_dir={tmp_path}/run", f"train.tasks.a={tmp_path}/a.jsonl"]) == 2
    assert f"a.jsonl, line 3: {message}" in capsys.readouterr().err and not snapshot(tmp_path / "run")


ARC = [("Question: Why?\nAnswer:", " sun"), ("Question: Why?\nAnswer:", " rain")]
MMLU = "The following are multiple choice questions (with answers) about world facts.\n\n"
MMLU += "Why?\nA. a\nB. b\nC. c\nD. d\nAnswer:"
BOOLQ = [("It rains.\nQuestion: is it wet?\nAnswer:", f" {word}") for word in ("no", "yes")]
PUBLISHED = {
    "arc": ({"question": "Why?", "choices": {"text": ["sun", "rain"], "label": ["1", "2"]}, "answerKey": "2"}, ARC),
    "arc_of_ai2": (
        {
            "question": {"stem": "Why?", "choices": [{"text": "sun", "label": "A"}, {"text": "rain", "label": "B"}]},
            "answerKey": "B",
        },
        ARC,
    ),
    "piqa": ({"goal": "Why?", "sol1": "sun", "sol2": "rain", "label": 1}, ARC),
    "hellaswag": (
        {"activity_label": "Tea", "ctx_a": "[header] Boil [title] Pour.", "ctx_b": "then HE", "label": "1"}
        | {"endings": ["[step] sips", "spills [x] it "]},
        [("Tea: Boil. Pour. Then he", "  sips"), ("Tea: Boil. Pour. Then he", " spills it")],
    ),
    "mmlu": (
        {"question": "Why? ", "subject": "world_facts", "choices": ["a", "b", "c", "d"], "answer": 1},
        [(MMLU, f" {letter}") for letter in "ABCD"],
    ),
    "winogrande": (
        {"sentence": "So _ fell.", "option1": "Al", "option2": "Bo", "answer": "2"},
        [("So Al", " fell."), ("So Bo", " fell.")],
    ),
    "boolq": ({"question": "is it wet", "passage": "It rains.", "answer": True}, BOOLQ),
    "super_glue": ({"question": "is it wet", "passage": "It rains.", "idx": 0, "label": 1}, BOOLQ),
}


def read(path):
    return [(question.choices, question.gold) for question in read_questions(path)]


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_task_gets_lm_evals_prompt_from_any_kind_of_file(tmp_path, name):
    row, choices = PUBLISHED[name]
    table = pd.DataFrame([row, row])
    write_rows(tmp_path / "a.jsonl", [row, row])
    (tmp_path / "a.json").write_text(json.dumps([row, row], indent=1))
    table.to_parquet(tmp_path / "a.parquet")
    table.to_feather(tmp_path / "a.arrow")
    if not any(isinstance(value, list | dict) for value in row.values()):
        (tmp_path / "a.csv").write_text("A title\n\n" + table.to_csv(sep=";", index=False))
    for path in tmp_path.iterdir():
        assert read(path) == [(choices, 1)] * 2, path.name


def test_the_original_files_of_piqa_and_mmlu(tmp_path):
    write_rows(tmp_path / "valid.jsonl", [{"goal": "Why?", "sol1": "sun", "sol2": "rain"}])
    (tmp_path / "valid-labels.lst").write_text("1\n")
    (tmp_path / "world_facts_test.csv").write_text("Why?,a,b,c,d,B\n")
    assert read(tmp_path / "valid.jsonl") == [(ARC, 1)]
    assert read(tmp_path / "world_facts_test.csv") == [(PUBLISHED["mmlu"][1], 1)]


def test_a_folder_with_several_splits_is_refused(tmp_path):
    for name in ("train.jsonl", "validation.jsonl"):
        write_rows(tmp_path / name, [PUBLISHED["piqa"][0]])
    with pytest.raises(InputError, match="several splits"):
        read_questions(tmp_path)


def test_rows_without_a_question_are_skipped_and_a_trailing_space_changes_nothing(tmp_path):
    def requests(doc_id, context):
        pairs = enumerate({"context": context, "continuation": answer} for _, answer in ARC)
        return [{"request": pair, "idx": number, "doc_id": doc_id, "label": 1} for number, pair in pairs]

    olmo = write_rows(tmp_path / "a.jsonl", requests(0, ARC[0][0]) + requests(1_000_000, "Answer:"))
    spaced = write_rows(tmp_path / "b.jsonl", [{"query": f"{ARC[0][0]} ", "choices": ["sun", "rain"], "gold": 1}])
    assert read(olmo) == read(spaced) == [(ARC, 1)]


def test_tasks_of_one_name_are_told_apart_by_their_folders(trained, tmp_path, capsys):
    folders = [tmp_path / name / "zero_shot" for name in ("river", "town")]
    for count, folder in enumerate(folders, 1):
        folder.mkdir(parents=True)
        write_rows(folder / "a.jsonl", pairs(count))
    found = evaluated(capsys, trained.path, *folders)
    assert {name: score["questions"] for name, score in found.items()} == {"river/zero_shot": 1, "town/zero_shot": 2}


@pytest.mark.slow
def test_a_sweep_scores_an_edited_or_added_task_again_without_training(tiny, tmp_path, capsys):
    task, added = write_rows(tmp_path / "a.jsonl", pairs(4)), write_rows(tmp_path / "b.jsonl", pairs(6))
    (tmp_path / "study.yaml").write_text(f"base: {tiny}\ngrid: {{model.placement: [pre]}}\n")
    sweep = ["sweep", f"--config={tmp_path}/study.yaml", f"--out={tmp_path}/sweep", f"train.tasks.a={task}"]
    assert main(sweep) == 0
    (run,) = (tmp_path / "sweep/runs").iterdir()
    metrics = (run / "metrics.jsonl").read_bytes()
    write_rows(task, pairs(5))
    assert main([*sweep, f"train.tasks.b={added}"]) == 0
    scores = json.loads((run / "summary.json").read_text())["tasks"]
    assert (run / "metrics.jsonl").read_bytes() == metrics and [each["questions"] for each in scores.values()] == [5, 6]
    assert_same_score(scores["a"], evaluated(capsys, run, task)["a"])
    assert main([*sweep, f"train.tasks.b={added}"]) == 0 and "1 done, 0 to go" in capsys.readouterr().err


def test_mmlu_as_a_table_with_a_title_and_a_header(tmp_path):
    (tmp_path / "quiz.csv").write_text("My quiz\nQuestion;A;B;C;D;Answer\nWhich purrs?;dog;cat;cow;hen;b\n")
    (question,) = read_questions(tmp_path / "quiz.csv")
    assert question.gold == 1
    assert question.choices[1] == ("Which purrs?\nA. dog\nB. cat\nC. cow\nD. hen\nAnswer:", " B")
