"""Per-block measures of the activations, taken by hooks that exist only on monitored steps and change no result."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from normlab.common.storage import Json
from normlab.model.decoder import Decoder

if TYPE_CHECKING:
    from normlab.training.group import Group

FULL_ATTENTION_CONTEXT = 256  # at n times this context, attention is measured on every n-th row of the global batch
LOGITS_AT_ONCE = 1 << 22
_MAXIMA = ("residual_max", "attention_logit_max")


class Monitor:
    def __init__(self, model: Decoder, group: "Group") -> None:
        self.model, self.group = model, group
        self.row_stride = math.ceil(model.config.seq_len / FULL_ATTENTION_CONTEXT)
        self._seen: dict[str, list[Tensor]] = defaultdict(list)  # a number per forward pass and block, on the device

    @contextmanager
    def watching(self, first_row: int) -> Iterator[None]:
        """Around the forward pass of the micro-batch that starts at `first_row` of the global batch.

        Not around the backward pass, where activation checkpointing runs the blocks again.
        """
        block: Any
        with ExitStack() as hooks:

            def watch(module: Any, look: Any) -> None:
                hooks.enter_context(module.register_forward_hook(partial(self._note, look)))

            for block in self.model.blocks:
                watch(block, _stream)
                watch(block.attention.branch.mix, partial(_attention, -first_row % self.row_stride, self.row_stride))
                for name in ("attention", "mlp"):
                    sublayer = getattr(block, name)
                    watch(sublayer, lambda inputs, _, name=name: {f"{name}_input": _mean_square(inputs[0])})
                    watch(sublayer.dropout, lambda _, update, name=name: {f"{name}_update": _mean_square(update)})
                    watch(sublayer.sum_norm, lambda inputs, _, name=name: {f"{name}_sum": _mean_square(inputs[0])})
            yield

    @torch.no_grad()
    def _note(self, look: Any, module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        with torch.autocast(output.device.type, enabled=False):
            for name, value in look(inputs, output).items():
                self._seen[name].append(value)

    def read(self) -> Json:
        """The measures over the global batch. Called on every rank; it syncs with the host."""
        seen = {name: torch.stack(values).view(-1, len(self.model.blocks)) for name, values in self._seen.items()}
        self._seen.clear()
        # A NaN can get lost in a reduction by maximum; infinity cannot.
        maxima = torch.stack([seen.pop(name).nan_to_num(math.inf, math.inf, -math.inf).amax(0) for name in _MAXIMA])
        means = torch.stack([values.double().mean(0) for values in seen.values()]) / self.group.world_size
        mean = dict(zip(seen, self.group.sum(means).cpu().numpy(), strict=True))
        measures = dict(zip(_MAXIMA, self.group.max(maxima).cpu().numpy(), strict=True))
        with np.errstate(all="ignore"):
            measures["residual_rms"] = np.sqrt(mean["residual"])
            measures["attention_entropy"] = mean["entropy"] / mean["attention_rows"]
            measures |= {name: mean[name] for name in ("angular_distance", "token_similarity")}
            for name in ("attention", "mlp"):
                measures[f"{name}_sum_rms"] = np.sqrt(mean[f"{name}_sum"])
                measures[f"{name}_branch_ratio"] = np.sqrt(mean[f"{name}_update"] / mean[f"{name}_input"])
        return {f"layer_{name}": values.tolist() for name, values in measures.items()}


def _mean_square(x: Tensor) -> Tensor:
    return x.square().mean()


def _stream(inputs: tuple[Tensor, ...], output: Tensor) -> dict[str, Tensor]:
    before, after = F.normalize(inputs[0], dim=-1, eps=1e-30), F.normalize(output, dim=-1, eps=1e-30)
    time = output.size(1)
    # The mean cosine over all pairs of positions, without forming the pairs: |Σu|² = Σ|u|² + Σ(i≠j) u_i·u_j.
    pairs = after.sum(1).square().sum(-1) - after.square().sum((1, 2))
    # arccos of the cosine, in a form that stays exact for small angles.
    angles = 2 * ((before - after).norm(dim=-1) / 2).clamp(max=1).asin()
    return {
        "residual": _mean_square(output),
        "residual_max": output.abs().amax(),
        "angular_distance": angles.mean() / math.pi,
        "token_similarity": pairs.mean() / max(time * (time - 1), 1),
    }


def _attention(first: int, stride: int, inputs: tuple[Any, ...], output: Tensor) -> dict[str, Tensor]:
    """Flash kernels never show the logits, so they are computed again, a few queries at a time."""
    q, k = (each[first::stride].float() for each in inputs[:2])
    (rows, heads, time, head_dim), documents = q.shape, inputs[3].documents
    q, k = q * head_dim**-0.5, k.repeat_interleave(heads // k.size(1), 1)
    largest, entropy = q.new_full((), -math.inf), q.new_zeros(())
    queries = max(LOGITS_AT_ONCE // max(rows * heads * time, 1), 1)
    for start in range(0, time if rows else 0, queries):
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
