import io
import json
import random

import pytest
import sentencepiece
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from normlab.data.tokenizer import ByteTokenizer, CharTokenizer, IdTokenizer, JsonTokenizer, SentencePieceTokenizer
from normlab.hf.export.hub_tokenizers import write_hub_tokenizer
from tests.support import sentences

TEXT = sentences(random.Random(0), 300) + "def f():\n        return 'ññ 日本'  # <a>\n" * 50
LOSSLESS = ("byte", "char", "bpe", "json")
parts = st.sampled_from(
    [" ", "  ", "\n", "the", " cat", "é", "日", "\u2581", "<|endoftext|>", "</s>", "<0x41>", "<unk>"]
)
texts = st.lists(parts | st.text(max_size=4)).map("".join)


def brought(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()), model_writer=model, hard_vocab_limit=False, minloglevel=2, **options
    )
    return SentencePieceTokenizer(model.getvalue())


def with_a_start_token():
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([TEXT], 300, special_tokens=["<s>", "</s>"], show_progress=False)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return JsonTokenizer(backend.to_str().encode())


LLAMA_STYLE = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
MAKERS = {
    "byte": ByteTokenizer,
    "char": lambda: CharTokenizer.train([TEXT]),
    "bpe": lambda: SentencePieceTokenizer.train([TEXT], 360),
    "json": with_a_start_token,
    "llama-style": lambda: brought(model_type="bpe", vocab_size=340, **LLAMA_STYLE),
    "default-bpe": lambda: brought(model_type="bpe", vocab_size=80, eos_id=-1),
    "default-unigram": lambda: brought(vocab_size=80),
}


def in_transformers(tokenizer, folder):
    write_hub_tokenizer(tokenizer, folder, 10**6)
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module", params=MAKERS)
def pair(request, tmp_path_factory):
    ours = MAKERS[request.param]()
    return request.param, ours, in_transformers(ours, tmp_path_factory.mktemp("tokenizer"))


@pytest.mark.slow
@settings(max_examples=300)
@given(texts)
@example(TEXT)
def test_the_same_ids_on_any_string(pair, text):
    kind, ours, theirs = pair
    ids = theirs(text)["input_ids"]
    assert (ids, theirs.eos_token_id, len(theirs)) == (ours.encode(text), ours.end_id, ours.vocab_size)
    if kind in LOSSLESS:
        assert theirs.decode(ids) == text


def test_bare_ids(tmp_path):
    theirs = in_transformers(IdTokenizer(json.dumps({"vocab_size": 50257}).encode()), tmp_path)
    assert theirs("7 50256 502")["input_ids"] == [7, 50256, 502]
