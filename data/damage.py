"""Finding damaged shards at each start, without reading a large corpus through."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from normlab.common.storage import file_sha256
from normlab.data.spans import sample_bytes

HASHED_BYTES = 1 << 25  # a corpus up to this size is hashed whole


def joint_sha256(digests: Iterable[str]) -> str:
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def is_blank(content: bytes | np.ndarray) -> bool:
    """All 0x00 or all 0xFF, as a failed disk or an unfinished copy leaves it."""
    values = np.frombuffer(content, np.uint8)
    return not values.any() or values.min() == 0xFF


def find_damage(paths: Sequence[Path], dtype: np.dtype, vocab_size: int, sha256: str) -> str | None:
    """What is wrong with the shards, if anything."""
    must_hash = sum(path.stat().st_size for path in paths) <= HASHED_BYTES
    for path in paths:
        blocks = sample_bytes(path)
        if any(np.frombuffer(block, dtype, len(block) // dtype.itemsize).max() >= vocab_size for block in blocks):
            return f"{path.name} has ids past the tokenizer's last"
        blank = [is_blank(block) for block in blocks]
        if all(blank) and len(blocks) > 1 and not must_hash:
            return f"{path.name} is blank"
        if any(blank):  # a text may repeat token 0 that often, and only the hash can tell
            must_hash = True
    if must_hash and joint_sha256(map(file_sha256, paths)) != sha256:
        return "its shards are not as they were written"
    return None
