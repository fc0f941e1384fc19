import gzip
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from normlab.configs.errors import InputError
from normlab.data import cache, shards, split
from normlab.data.sources import find_files
from tests.data.corpora import all_documents, documents, prepared, write_json_lines

TEXTS = ["2020-01-01", "007", "NA", "  spaced \n\n\tout ", "naïve ▁ 日本", *(f"document {i}" for i in range(40))]


def test_a_single_text_file_keeps_its_tail_for_validation(tmp_path):
    text = "".join(f"line {i} é\n\n" for i in range(9000))
    (tmp_path / "one.txt").write_text(text)
    corpus = prepared(tmp_path / "one.txt", tokenizer="bpe", vocab_size=300, val_fraction=0.25)
    cut = len(text) * 3 // 4
    assert (documents(corpus, "train"), documents(corpus, "val")) == ([text[:cut]], [text[cut:]])
    assert corpus.meta["documents"] == 1


def test_the_tokenizer_never_sees_validation_text(tmp_path):
    (tmp_path / "one.txt").write_text("é" * 900 + "ß" * 100)
    assert prepared(tmp_path / "one.txt", tokenizer="char").tokenizer.characters == ["é"]


def test_records_keep_their_text(tmp_path):
    lines = write_json_lines(tmp_path / "a.jsonl", TEXTS)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.read_bytes()))
    pq.write_table(pa.table({"id": range(len(TEXTS)), "text": TEXTS}), tmp_path / "a [1].parquet")
    for name in ("a.jsonl", "a.jsonl.gz", "a [1].parquet"):
        corpus = prepared(tmp_path / name)
        assert all_documents(corpus) == sorted(TEXTS)
        assert corpus.meta["documents"] == len(TEXTS)


@pytest.mark.parametrize("count", [2, 200, 3000])
def test_identical_documents_stay_on_one_side(tmp_path, monkeypatch, count):
    monkeypatch.setattr(split, "SURVEYED_DOCUMENTS", 1000)
    corpus = prepared(write_json_lines(tmp_path / "a.jsonl", [f"document {i:04}" for i in range(count)] * 2))
    train, val = documents(corpus, "train"), documents(corpus, "val")
    assert not set(train) & set(val)
    assert len(val) / (2 * count) == pytest.approx(max(0.1, 1 / count), abs=0.015)


def test_folders_globs_and_lists(tmp_path, caplog):
    (tmp_path / "sub").mkdir()
    for name in ("a.txt", "sub/b.txt", "README.md", "picture.png", ".hidden.txt"):
        (tmp_path / name).write_text(name)
    for source in (tmp_path, tmp_path / "**/*.txt", [tmp_path / "a.txt", tmp_path / "sub", tmp_path / "a.txt"]):
        assert all_documents(prepared(source)) == ["a.txt", "sub/b.txt"]
    assert "Left out 2 file(s)" in caplog.text


def test_the_builtin_corpus_is_the_standard_library():
    files = find_files(["builtin"])
    assert any(path.samefile(os.__file__) for path in files)
    assert 5e6 < sum(path.stat().st_size for path in files) < 20e6


def test_the_cache_is_used_until_the_source_changes(tmp_path, monkeypatch):
    path = write_json_lines(tmp_path / "a.jsonl", ["one", "two"])
    first = prepared(path)
    with monkeypatch.context() as patched:
        patched.setattr(cache, "prepare", lambda *_: pytest.fail("prepared twice"))
        assert prepared(path).folder == first.folder
    stat = path.stat()
    write_json_lines(path, ["one", "six"])
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert all_documents(prepared(path)) == ["one", "six"]


def test_tokens_read_across_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 50)
    corpus = prepared(write_json_lines(tmp_path / "a.jsonl", TEXTS))
    assert len(corpus.train.paths) > 5
    assert all_documents(corpus) == sorted(TEXTS)
    tokens = corpus.train.read(0, len(corpus.train))
    assert np.array_equal(np.load(corpus.folder / shards.COUNTS_FILE), np.bincount(tokens, minlength=257))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', r"a.jsonl, line 3: not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"text": 5}\n', r"a.jsonl, line 2: 'text' holds no text"),
        ("a.jsonl", b'{"title": "a", "body": "b"}\n', r"'title', 'body'.*--text-field"),
        ("a.txt", "one\ncafé\n".encode("cp1252"), r"a.txt, line 2: not valid utf-8.*--encoding"),
        ("a.txt", b"", "no text"),
        ("a.txt.gz", gzip.compress(b"some text", mtime=0)[:-9], "cut short"),
    ],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        prepared(tmp_path / name)
