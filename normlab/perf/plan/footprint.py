"""A rank's peak memory, from the shapes and from what a block really keeps for its backward pass."""

from functools import cached_property

import torch

from normlab.common import torch_internals
from normlab.common.devices import DTYPES
from normlab.common.memory import LARGE_STREAM_BYTES
from normlab.configs.schema import RunConfig
from normlab.diagnostics import activations
from normlab.model.attention import Scope, rotation_at
from normlab.model.decoder import build_block
from normlab.model.init import describe_parameters
from normlab.training.cross_entropy import LOGITS_AT_ONCE
from normlab.training.hardware import state_bytes
from normlab.training.optim.optimizers import moment_names
from normlab.training.zero.config import BUCKET_ELEMENTS

# The interpreter and its libraries; on a GPU, the CUDA context and NCCL's buffers.
BASE_BYTES = {"cpu": 380 << 20, "cuda": 1536 << 20}
HEAP_SLACK = 1.4  # the holes between the tensors that common.memory keeps on the heap


class Footprint:
    def __init__(self, config: RunConfig, vocab_size: int, device: str, precision: str, ranks: int) -> None:
        self.config = config
        self.vocab_size = vocab_size
        self.device = device
        self.ranks = ranks
        self.dtype = DTYPES[precision]
        parameters = describe_parameters(config.model, vocab_size).values()
        self.params = sum(each.size for each in parameters)
        self.block_params = sum(each.size for each in parameters if each.block == 0)
        self.moments = sum(len(moment_names(config.optim, each)) * each.size for each in parameters)

    @property
    def checkpoint_bytes(self) -> int:
        return 4 * (self.params + self.moments)

    def peak_bytes(self, stage: int, micro_batch_size: int, recompute: bool) -> float:
        """The state, plus the larger of what the forward pass holds and what a monitored update copies."""
        model = self.config.model
        tokens = micro_batch_size * model.seq_len
        stream = 4 * tokens * model.d_model
        fixed, per_row = self._kept_by_a_block
        block = fixed + per_row * micro_batch_size
        blocks: float = model.n_layer * stream + block if recompute else model.n_layer * block
        if self.device == "cpu" and model.n_layer * stream < LARGE_STREAM_BYTES:
            blocks *= HEAP_SLACK
        blocks += 16 * min(tokens * model.n_head * model.seq_len, activations.LOGITS_AT_ONCE)
        head = self.vocab_size * model.d_model
        # A chunk's logits, their log-softmax and two gradients; and the head's gradient.
        loss = 16 * min(tokens * self.vocab_size, LOGITS_AT_ONCE[self.device]) + 4 * head + 4 * stream
        shards = self.ranks if stage else 1
        state = state_bytes(self.params, stage, self.ranks) - 4 * (2 * self.params - self.moments) / shards
        # Without accumulation, the gradients appear only as the activations go.
        is_accumulated = micro_batch_size * self.ranks < self.config.train.batch_size
        absent = 0 if is_accumulated or stage == 3 else 4 * self.params / (self.ranks if stage == 2 else 1)
        if stage:
            exchange = 4 * min(self.params, BUCKET_ELEMENTS)
        elif self.ranks > 1:
            exchange = 4 * self.params
        else:
            exchange = 0
        gathered = 8 * max(self.block_params, head) if stage == 3 else 0
        update = 4 * self.params / self.ranks * (2 if stage else 1)
        return BASE_BYTES[self.device] + state + exchange + gathered + max(blocks + loss - absent, update)

    @cached_property
    def _kept_by_a_block(self) -> tuple[int, int]:
        """Bytes, whatever the batch and for each of its rows."""
        one, two = self._trace(1), self._trace(2)
        return 2 * one - two, two - one

    def _trace(self, rows: int) -> int:
        """On tensors without data, so a model of any size takes a moment. Flash attention is assumed."""
        model = self.config.model.model_copy(update={"attention_dropout": 0.0})
        kept: dict[int, torch.UntypedStorage] = {}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            kept[torch_internals.storage_id(tensor)] = tensor.untyped_storage()
            return tensor

        autocast = torch.autocast("cpu", self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False)
        with (
            torch_internals.tensors_without_data(),
            autocast,
            torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
        ):
            block, x = build_block(model, model.n_layer - 1), torch.empty(rows, model.seq_len, model.d_model)
            rotation = rotation_at(torch.arange(model.seq_len), model) if model.position == "rope" else None
            block(x.requires_grad_(), Scope(rotation))
        weights = {torch_internals.storage_id(parameter) for parameter in block.parameters()}
        return sum(storage.nbytes() for key, storage in kept.items() if key not in weights)
