"""Trainers' printed logs. A line may have anything before it, such as a time or a rank, and colours inside."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import IO

import numpy as np

from normlab.common.errors import InputError
from normlab.runs.logs.keys import choose_loss_key
from normlab.runs.logs.series import Series

_CHUNK = 1 << 20
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Something must follow the number, or a kill may have cut it short.
_LOSS = r" *([-+]?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|nan|NAN|NaN|inf|INF))(?=[\s,|(])"

# For each trainer and key, a pattern that captures the step and the loss. Each starts with plain text, which is fast.
_PATTERNS = {
    "nanoGPT": {
        "loss": rf"iter (\d+): loss{_LOSS}",
        "val_loss": rf"step (\d+): train loss \S+, val loss{_LOSS}",
    },
    "llm.c": {"loss": rf"step +(\d+)(?:/\d+)?(?: \||:) (?:train )?loss{_LOSS}(?!,)"},
    "llm.c's main.log": {
        "loss": rf"s:(\d+) trl:{_LOSS}",
        "val_loss": rf"s:(\d+) tel:{_LOSS}",
    },
    "modded-nanogpt": {
        "loss": rf"step:(\d+)(?:/\d+)? train_loss:{_LOSS}",
        "val_loss": rf"step:(\d+)(?:/\d+)? val_loss:{_LOSS}",
    },
    "Megatron": {
        # It prints no loss for an interval in which every loss was NaN: the second group is then empty.
        "loss": rf"iteration +(\d+)/ *\d+ \|(?:.* lm[ _]loss:{_LOSS}|.* nan iterations: +[1-9])",
        "val_loss": rf"loss at iteration (\d+)[^|\n]*\| lm[ _]loss value:{_LOSS}",
    },
    "torchtitan": {
        # A pipeline stage that has no loss prints a negative one.
        "loss": rf"step:(?<!validate step:) *(\d[\d,]*) [^\n]{{0,40}}?(?<!_)loss:(?! *-\d){_LOSS}",
        "val_loss": rf"validate step: *(\d+) +loss:(?! *-\d){_LOSS}",
    },
}


def is_text_log(head: str) -> bool:
    plain = _COLOUR.sub("", head)
    return any(re.search(pattern, plain) for patterns in _PATTERNS.values() for pattern in patterns.values())


def read_text_log(file: IO[str], source: str, loss_key: str | None) -> Series:
    trainers = list(_PATTERNS)
    found: dict[str, list[np.ndarray]] = defaultdict(list)
    for chunk in _chunks(file):
        for trainer in trainers:
            for key, pattern in _PATTERNS[trainer].items():
                if matches := re.findall(pattern, chunk):
                    pairs = [(float(step.replace(",", "")), float(loss or "nan")) for step, loss in matches]
                    found[key].append(np.array(pairs))
            if "loss" in found:
                trainers = [trainer]
                break
    if not found:
        raise InputError(
            f"{source} has no loss that normlab can read. Give TensorBoard events, a CSV file with a header, "
            "JSON Lines, trainer_state.json, or the log of nanoGPT, llm.c, modded-nanogpt, Megatron or torchtitan."
        )
    key = choose_loss_key({key: sum(map(len, parts)) for key, parts in found.items()}, loss_key, source)
    steps, losses = np.concatenate(found[key]).T
    return Series(key, steps, losses)


def _chunks(file: IO[str]) -> Iterator[str]:
    """Whole lines, without colours."""
    while chunk := file.read(_CHUNK):
        yield _COLOUR.sub("", chunk + file.readline())
