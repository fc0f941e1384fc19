"""The width of the integers in token files that have no header."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from normlab.common.errors import InputError
from normlab.data.damage import is_blank
from normlab.data.files import TOKEN_DTYPE_FLAG
from normlab.data.spans import sample_bytes

LARGEST_LIKELY_ID = 1 << 21
BLANK_BYTES = 128  # a shorter file may be all zeros by chance
NANOGPT_NAMES = ("train.bin", "val.bin")


def find_dtype(paths: Sequence[Path]) -> np.dtype:
    """The one kind that fits all of a source's files. A file that is too short to tell follows the others."""
    found = {dtype: path for path in paths if (dtype := _dtype_of(path))}
    if len(found) > 1:
        seen = " and ".join(f"{path} like {np.dtype(dtype).name}" for dtype, path in found.items())
        raise InputError(f"The files' widths differ: {seen}. Check them, and name the width with {TOKEN_DTYPE_FLAG}.")
    if not found:
        raise InputError(
            f"{paths[0]} has no header, and its bytes do not tell how wide a token is. "
            f"Name the integers with {TOKEN_DTYPE_FLAG}, such as uint8, uint16 or uint32."
        )
    return np.dtype(next(iter(found)))


def _dtype_of(path: Path) -> str | None:
    """Read at its true width, a token's lower half is unlike its upper half. Two tokens side by side are alike."""
    sample = b"".join(sample_bytes(path))
    if len(sample) >= BLANK_BYTES and is_blank(sample):
        raise InputError(f"{path} is damaged: it is all 0x00 or all 0xFF. Copy it again.")
    for dtype in ("<i8", "<i4"):
        ids = np.abs(_as(sample, dtype).astype(float))
        if ids.any() and ids.max() < LARGEST_LIKELY_ID:
            upper, lower = np.divmod(ids, 2.0 ** (4 * np.dtype(dtype).itemsize))
            if not upper.any() or np.mean(lower > upper.max()) > 0.5:
                return dtype
    pairs = _as(sample, "<u2")
    if len(pairs) < 2 or np.mean(pairs[1::2] > pairs[0::2].max()) > 0.9:  # floats, or big-endian integers
        return None
    upper, lower = np.divmod(pairs, 256)
    if _are_unlike(lower, upper):
        return "<u2"
    # Bytes of text are never spread evenly, and nanoGPT writes 16 bits.
    is_even = np.bincount(lower).max() < max(len(lower) / 25, 8)
    return "<u2" if is_even and path.name in NANOGPT_NAMES else None


def _as(sample: bytes, dtype: str) -> np.ndarray:
    return np.frombuffer(sample, dtype, count=len(sample) // np.dtype(dtype).itemsize)


def _are_unlike(lower: np.ndarray, upper: np.ndarray) -> bool:
    if lower.any() and not upper.any():
        return True
    if np.sum(lower > upper.max()) >= max(30, 0.05 * len(lower)):
        return True
    lower_counts = np.bincount(lower, minlength=256)
    upper_counts = np.bincount(upper, minlength=256)
    both = lower_counts + upper_counts
    chi_squared = (lower_counts - upper_counts)[both > 0] ** 2 / both[both > 0]
    return bool(chi_squared.mean() > 3 and np.abs(lower_counts - upper_counts).sum() > 0.3 * len(lower))
