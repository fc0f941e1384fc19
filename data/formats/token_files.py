"""Files of token ids: Megatron's .bin and .idx, llm.c's and modded-nanogpt's shards, .npy, and bare integers."""

import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from normlab.common.errors import InputError
from normlab.configs.schema import DataConfig
from normlab.data.files import COMPRESSED_SUFFIXES, TOKEN_DTYPE_FLAG, SourceFile, format_of, is_binary
from normlab.data.formats import token_tables
from normlab.data.formats.readers import READERS
from normlab.data.formats.token_width import find_dtype
from normlab.data.spans import Span

BARE_SUFFIXES = (".bin", ".npy")  # OLMo's .npy files have no header
NPY_MAGIC = b"\x93NUMPY"

# llm.c's dev/data/data_common.py: 256 int32s, of which the first three are the magic, the version and the count.
LLMC_HEADER_BYTES = 1024
LLMC_KINDS = {struct.pack("<i", 20240520): (1, "<u2"), struct.pack("<i", 20240801): (7, "<u4")}
LLMC_EVAL_MAGIC = struct.pack("<i", 20240522)

# Megatron-LM's indexed_dataset.py: the magic, the version, the dtype's code, and the counts of sequences and documents.
# Each sequence's int32 length and int64 byte offset follow, and then each document's int64 start.
MEGATRON_HEADER = struct.Struct("<9sQBQQ")
MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def has_header(path: Path) -> bool:
    head = _head(path)
    return head[:4] in LLMC_KINDS or head.startswith(NPY_MAGIC) or index_of(path) is not None


def holds_tokens(path: Path, config: DataConfig) -> bool:
    if format_of(path) in token_tables.SUFFIXES:
        return token_tables.holds_tokens(path, config)
    if has_header(path) or format_of(path) in BARE_SUFFIXES:
        return True
    if not config.token_dtype or format_of(path) in (*READERS, ".idx", ".pkl", ".model"):
        return False
    return np.dtype(config.token_dtype).itemsize == 1 or is_binary(_head(path))


def index_of(path: Path) -> Path | None:
    """The .idx file beside Megatron's .bin."""
    index = path.with_suffix(".idx")
    return index if path.suffix == ".bin" and index.is_file() else None


def read_tokens(files: Sequence[SourceFile], config: DataConfig) -> Iterator[tuple[SourceFile, Span | np.ndarray]]:
    """Each file's tokens in order: where they lie, or the ids themselves where the format has to be decoded."""
    paths = [Path(file.location) for file in files]
    tables = {path for path in paths if format_of(path) in token_tables.SUFFIXES}
    spans = {path: _span_by_header(path) for path in paths if path not in tables}
    if bare := [path for path, span in spans.items() if span is None]:
        dtype = np.dtype(config.token_dtype).newbyteorder("<") if config.token_dtype else find_dtype(bare)
        spans |= {path: _bare_span(path, dtype) for path in bare}
    for file, path in zip(files, paths, strict=True):
        span = spans.get(path)
        for tokens in token_tables.read_table(path, config) if span is None else [span]:
            yield file, tokens


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)


def _span_by_header(path: Path) -> Span | None:
    head = _head(path)
    if not head:
        raise InputError(f"{path} is empty. Write it again, or leave it out.")
    if path.suffix.lower() in COMPRESSED_SUFFIXES:
        raise InputError(f"{path} is compressed, and tokens are read in place. Unpack it.")
    if index := index_of(path):
        return _megatron_span(path, index)
    if head[:4] in LLMC_KINDS:
        return _llmc_span(path, head)
    if head.startswith(NPY_MAGIC):
        return _npy_span(path)
    if head.startswith(LLMC_EVAL_MAGIC):
        raise InputError(f"{path} holds llm.c's multiple-choice questions, not running text. Leave it out.")
    if head.startswith(b"PK\3\4"):
        raise InputError(f"{path} is a zip archive, as torch.save writes. Save the ids with numpy.save.")
    return None


def _bare_span(path: Path, dtype: np.dtype) -> Span:
    tokens, remainder = divmod(path.stat().st_size, dtype.itemsize)
    if remainder:
        raise InputError(
            f"{path} ends inside a {8 * dtype.itemsize}-bit token. "
            f"Copy it again if it is cut short, or name its integers with {TOKEN_DTYPE_FLAG}."
        )
    return Span(path, dtype, 0, tokens)


def _whole(span: Span, promised_by: str) -> Span:
    size = span.path.stat().st_size
    if size != span.end:
        raise InputError(
            f"{span.path} has {size:,} bytes, and {promised_by} says {span.end:,}. "
            "It is cut short or damaged: copy it again."
        )
    return span


def _llmc_span(path: Path, head: bytes) -> Span:
    if len(head) < LLMC_HEADER_BYTES:
        raise InputError(f"{path} is cut short inside its header. Copy it again.")
    known_version, dtype = LLMC_KINDS[head[:4]]
    version, tokens = struct.unpack_from("<iI", head, 4)
    if version != known_version:
        raise InputError(f"{path} is an llm.c shard of version {version}, not {known_version}. Save its ids as .npy.")
    if dtype == "<u2" and path.stat().st_size == LLMC_HEADER_BYTES + 4 * tokens:
        dtype = "<u4"  # forks widen the tokens and keep the magic number
    return _whole(Span(path, np.dtype(dtype), LLMC_HEADER_BYTES, tokens), "its header")


def _npy_span(path: Path) -> Span:
    try:
        array = np.load(path, mmap_mode="r")
    except Exception as error:  # a damaged header raises whatever Python's parser does
        raise InputError(f"{path} is cut short, or no array of numbers ({str(error)[:100]}). Save it again.") from None
    if array.dtype.kind not in "iu":
        raise InputError(f"{path} holds {array.dtype.name}, not token ids. Save integers, or leave it out.")
    if not array.flags.c_contiguous:
        raise InputError(f"{path} is stored column by column. Save it again with numpy.ascontiguousarray.")
    return _whole(Span(path, array.dtype, array.offset, array.size), "its header")


def _megatron_span(path: Path, index: Path) -> Span:
    head = _head(index)
    if len(head) < MEGATRON_HEADER.size or not head.startswith(MEGATRON_MAGIC):
        raise InputError(f"{index} is cut short, or no Megatron index of the mmap kind. Copy or write it again.")
    _, version, code, sequences, documents = MEGATRON_HEADER.unpack_from(head)
    if version != 1 or code not in MEGATRON_DTYPES:
        raise InputError(f"{index} has version {version} and dtype code {code}: not token ids. Write it again.")
    if not sequences or index.stat().st_size < MEGATRON_HEADER.size + 12 * sequences + 8 * documents:
        raise InputError(f"{index} is cut short or empty. Copy or write it again.")
    dtype = np.dtype(MEGATRON_DTYPES[code])
    tokens = np.memmap(index, "<u4", "r", MEGATRON_HEADER.size, (sequences,)).sum(dtype=np.int64)
    return _whole(Span(path, dtype, 0, int(tokens)), index.name)
