"""The activations of normlab's own decoder: the stream measures, and those inside its blocks."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from normlab.common.storage import Json
from normlab.diagnostics.ranks import Ranks
from normlab.diagnostics.stream_measures import (
    STREAM_MAXIMA,
    BlockTotals,
    stream_measures,
    stream_sum_names,
    stream_totals,
)
from normlab.model.decoder import Block, Decoder

FULL_ATTENTION_CONTEXT = 256  # at n times this context, attention is measured on every n-th row of the global batch
LOGITS_AT_ONCE = 1 << 22
_SUBLAYERS = ("attention", "mlp")
_INNER_SUMS = (
    *("entropy", "attention_rows"),
    *(f"{name}_{part}" for name in _SUBLAYERS for part in ("input", "update", "sum")),
)

Measure = Callable[[tuple[Any, ...], Tensor], dict[str, Tensor]]  # of a module's inputs and output


class DecoderActivations:
    """Its hooks exist only on monitored steps, and change no result."""

    def __init__(self, model: Decoder, group: Ranks) -> None:
        self.model = model
        self.group = group
        self.row_stride = math.ceil(model.config.seq_len / FULL_ATTENTION_CONTEXT)
        self._sees_inside = all(type(block) is Block for block in model.blocks)  # a plug-in's may do anything there
        self._totals = BlockTotals(len(model.blocks))
        self._sums = stream_sum_names()
        self._maxima = list(STREAM_MAXIMA)
        if self._sees_inside:
            self._sums += _INNER_SUMS
            self._maxima.append("attention_logit_max")

    @contextmanager
    def watching(self, first_row: int) -> Iterator[None]:
        """Around the forward pass of the micro-batch that starts at `first_row` of the global batch.

        Not around the backward pass, where activation checkpointing runs the blocks again.
        """
        with ExitStack() as hooks:
            for index, block in enumerate(self.model.blocks):
                for module, measure in self._measures(block, first_row):
                    hooks.enter_context(module.register_forward_hook(partial(self._note, index, measure)))
            yield

    def _measures(self, block: Any, first_row: int) -> Iterator[tuple[nn.Module, Measure]]:
        yield block, lambda inputs, output: stream_totals(inputs[0], output)
        if not self._sees_inside:
            return
        yield block.attention.branch.mix, partial(_attention, -first_row % self.row_stride, self.row_stride)
        for name in _SUBLAYERS:
            sublayer = getattr(block, name)
            yield sublayer, partial(_input_mean_square, f"{name}_input")
            yield sublayer.dropout, partial(_output_mean_square, f"{name}_update")
            yield sublayer.sum_norm, partial(_input_mean_square, f"{name}_sum")

    @torch.no_grad()
    def _note(self, index: int, measure: Measure, module: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> None:
        with torch.autocast(output.device.type, enabled=False):
            self._totals.add(index, measure(inputs, output))

    def read(self) -> Json:
        """The measures over the global batch. Called on every rank; it syncs with the host."""
        totals = self._totals.reduce(self.group, self._sums, self._maxima)
        if not self._sees_inside:
            return stream_measures(totals)
        inner = {"attention_logit_max": totals["attention_logit_max"]}
        with np.errstate(all="ignore"):
            inner["attention_entropy"] = totals["entropy"] / totals["attention_rows"]
            for name in _SUBLAYERS:
                inner[f"{name}_sum_rms"] = np.sqrt(totals[f"{name}_sum"] / totals["calls"])
                inner[f"{name}_branch_ratio"] = np.sqrt(totals[f"{name}_update"] / totals[f"{name}_input"])
        return stream_measures(totals) | {f"layer_{name}": values.tolist() for name, values in inner.items()}


def _input_mean_square(name: str, inputs: tuple[Any, ...], output: Tensor) -> dict[str, Tensor]:
    return {name: inputs[0].square().mean()}


def _output_mean_square(name: str, inputs: tuple[Any, ...], output: Tensor) -> dict[str, Tensor]:
    return {name: output.square().mean()}


def _attention(first: int, stride: int, inputs: tuple[Any, ...], output: Tensor) -> dict[str, Tensor]:
    """Flash kernels never show the logits, so they are computed again, a few queries at a time."""
    q, k = (each[first::stride].float() for each in inputs[:2])
    rows, heads, time, head_dim = q.shape
    documents = inputs[3].documents
    largest = q.new_full((), -math.inf)
    entropy = q.new_zeros(())
    if not rows:
        return {}
    q = q * head_dim**-0.5
    k = k.repeat_interleave(heads // k.size(1), 1)
    queries = max(LOGITS_AT_ONCE // (rows * heads * time), 1)
    for start in range(0, time, queries):
        end = min(start + queries, time)
        unseen = torch.ones(end - start, end, dtype=torch.bool, device=q.device).triu(start + 1)
        if documents is not None:
            numbers = documents.numbers[first::stride, None]
            unseen = unseen | (numbers[:, :, start:end, None] != numbers[:, :, None, :end])
        logits = (q[:, :, start:end] @ k[:, :, :end].mT).masked_fill_(unseen, -1e30)
        largest = torch.maximum(largest, logits.amax())
        log_weights = logits.log_softmax(-1).clamp_(min=-80)  # exp is slow where it underflows
        entropy -= (log_weights.exp() * log_weights).sum()
    return {"attention_logit_max": largest, "entropy": entropy / (heads * time), "attention_rows": q.new_full((), rows)}
