"""Token files, laid out as their projects' writers lay them out. Each takes a path without its suffix."""

import struct
from functools import partial

import datasets
import numpy as np
import pyarrow as pa
from pyarrow import feather, parquet


def rows_of(ids):
    return [row.tolist() for row in np.array_split(ids, 7)]


def bare(dtype, stem, ids):
    ids.astype(dtype).tofile(f"{stem}.bin")


def npy(dtype, stem, ids):
    np.save(f"{stem}.npy", ids.astype(dtype).reshape(2, -1))


def llmc(magic, version, dtype, suffix, stem, ids):
    header = np.zeros(256, np.int32)
    header[:3] = magic, version, len(ids)
    stem.with_suffix(suffix).write_bytes(header.tobytes() + ids.astype(dtype).tobytes())


def megatron(code, dtype, stem, ids):
    lengths = np.array([len(row) for row in rows_of(ids)], np.int32)
    pointers = (np.cumsum(lengths, dtype=np.int64) - lengths) * np.dtype(dtype).itemsize
    starts = np.arange(len(lengths) + 1, dtype=np.int64)
    header = b"MMIDIDX\x00\x00" + struct.pack("<QBQQ", 1, code, len(lengths), len(starts))
    stem.with_suffix(".idx").write_bytes(header + lengths.tobytes() + pointers.tobytes() + starts.tobytes())
    bare(dtype, stem, ids)


def arrow(stem, ids):
    table = pa.table({"input_ids": rows_of(ids)})
    with pa.ipc.new_stream(f"{stem}.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=3)


def compressed_feather(stem, ids):
    feather.write_feather(pa.table({"input_ids": rows_of(ids)}), f"{stem}.feather", compression="lz4")


def padded_parquet(stem, ids):
    rows = rows_of(ids)
    columns = {"input_ids": [[*row, 0, 0] for row in rows], "attention_mask": [[1] * len(row) + [0, 0] for row in rows]}
    parquet.write_table(pa.table(columns), f"{stem}.parquet")


def save_to_disk(stem, ids):
    datasets.Dataset.from_dict({"input_ids": rows_of(ids)}).save_to_disk(stem, num_shards=2)


WRITERS = {
    **{f"bare {dtype}": partial(bare, dtype) for dtype in ("uint16", "int32", "uint32", "int64")},
    **{f"npy {dtype}": partial(npy, dtype) for dtype in ("<u2", ">i4", "<u8")},
    "llm.c gpt-2": partial(llmc, 20240520, 1, np.uint16, ".bin"),
    "llm.c llama-3": partial(llmc, 20240801, 7, np.uint32, ".bin"),
    "llm.c renamed": partial(llmc, 20240520, 1, np.uint16, ".txt"),
    "megatron uint16": partial(megatron, 8, np.uint16),
    "megatron int32": partial(megatron, 4, np.int32),
    "arrow": arrow,
    "feather": compressed_feather,
    "parquet": padded_parquet,
    "save_to_disk": save_to_disk,
}
