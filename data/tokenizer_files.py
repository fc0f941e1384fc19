"""Finding and opening a tokenizer: one that normlab saved, or one that a user brings."""

from pathlib import Path
from typing import Any

from normlab.configs.errors import InputError, suggest
from normlab.configs.storage import read_json
from normlab.data.files import HUB_PREFIX
from normlab.data.tokenizer import (
    FORMAT_VERSION,
    INFO_FILE,
    ByteTokenizer,
    CharTokenizer,
    IdTokenizer,
    JsonTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
)

MADE_KINDS = ("bpe", "char", "byte")
_BROUGHT: tuple[Any, ...] = (JsonTokenizer, SentencePieceTokenizer)
_OWN: tuple[Any, ...] = (ByteTokenizer, CharTokenizer, IdTokenizer)
_KINDS = {kind.kind: kind for kind in (*_OWN, *_BROUGHT)}


def load_tokenizer(folder: Path) -> Tokenizer:
    """The tokenizer that `Tokenizer.save` wrote."""
    kind = _KINDS[read_json(folder / INFO_FILE, FORMAT_VERSION)["kind"]]
    return _from_file(kind, folder / kind.file_name) if kind.file_name else kind()


def given_tokenizer(name: str) -> Tokenizer | None:
    """The tokenizer that `data.tokenizer` names, or None where one must be trained on the corpus."""
    if name in MADE_KINDS:
        return ByteTokenizer() if name == "byte" else None
    path = _download(name) if name.startswith(HUB_PREFIX) else Path(name).expanduser()
    if own := next((folder for folder in (path, path / "tokenizer") if (folder / INFO_FILE).is_file()), None):
        return load_tokenizer(own)
    file = next((each for each in (path, *(path / kind.file_name for kind in _BROUGHT)) if each.is_file()), None)
    if not file:
        raise InputError(f"The tokenizer {name!r} is neither a file nor a kind. {suggest(name, MADE_KINDS)}")
    return _from_file(JsonTokenizer if file.suffix == ".json" else SentencePieceTokenizer, file)


def _download(address: str) -> Path:
    from huggingface_hub import hf_hub_download

    name, _, revision = address.removeprefix(HUB_PREFIX).partition("@")
    try:
        return Path(hf_hub_download(name, "tokenizer.json", revision=revision or None))
    except Exception as error:  # its HTTP library's errors share no base with its own
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"{address} gave no tokenizer.json ({reason}). Check the name, or give a path.") from None


def _from_file(kind: Any, path: Path) -> Tokenizer:
    definition = path.read_bytes()
    try:
        return kind(definition)
    except Exception:  # `tokenizers` raises the bare class
        raise InputError(f"{path} is not a {kind.kind} tokenizer. Check the path, or use bpe.") from None
