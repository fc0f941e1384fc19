"""A model and its optimizer on the DeepSpeed engine, behaving alike in every ZeRO stage."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from normlab.configs.schema import RunConfig
from normlab.data.batches import PADDING
from normlab.data.tokenizer import Tokenizer
from normlab.model.decoder import Block, Decoder
from normlab.model.sampling import Sampling, sample
from normlab.training.costs import count_parameters
from normlab.training.deepspeed_config import build_deepspeed_config, explaining_refusals
from normlab.training.fingerprint import Fingerprint
from normlab.training.flash_attention import use_flash_attn_if_wanted
from normlab.training.group import Group
from normlab.training.hardware import DTYPES, choose_setup, is_native
from normlab.training.memory import keep_freed_memory
from normlab.training.muon import Muon
from normlab.training.objective import Objective
from normlab.training.optimizers import build_optimizer, is_left_to_muon
from normlab.training.shards import Shard, check_shards, find_shards, local_squares, stage3_range

WeightSource = Callable[[str, tuple[int, ...]], Tensor]  # a whole tensor, by name and shape


class Engine:
    def __init__(
        self, config: RunConfig, tokenizer: Tokenizer, micro_batch_size: int, group: Group, weights: WeightSource
    ) -> None:
        import deepspeed

        vocab_size, end_id = tokenizer.vocab_size, tokenizer.end_id if config.train.document_mask else None
        self.config, self.group, self.micro_batch_size = config, group, micro_batch_size
        self.params = count_parameters(config.model, vocab_size)
        self.setup = setup = choose_setup(
            config, group.device, self.params, group.world_size, group.ranks_on_this_host()
        )
        torch.set_num_threads(setup.threads)
        if group.device.type == "cuda":
            torch.set_float32_matmul_precision("high" if config.train.tf32 else "highest")
        else:
            keep_freed_memory(4 * micro_batch_size * config.model.seq_len * config.model.d_model * config.model.n_layer)
        with explaining_refusals(config):
            settings = build_deepspeed_config(config, setup, micro_batch_size, self.params)

        # zero.Init shards each layer as it is made, so no rank ever holds the whole model.
        sharded = setup.zero_stage == 3
        with deepspeed.zero.Init(config_dict_or_path=settings, dtype=torch.float32) if sharded else nullcontext():
            self.model = Decoder(config.model, vocab_size, config.train.activation_checkpointing)
        self._fill(weights)
        use_flash_attn_if_wanted(self.model, config, setup)
        if sharded:
            deepspeed.utils.set_z3_leaf_modules(self.model, [Block])  # one gather per block, not one per matrix
        if setup.compile:
            torch._dynamo.config.recompile_limit = 8 + 2 * config.model.n_layer  # past it, blocks would run eagerly
            for block in self.model.blocks:
                # Only `forward`: hooks on the block, ZeRO's among them, stay outside the graph.
                block.forward = torch.compile(block.forward)

        self.optimizer = build_optimizer(config.optim, self.model)
        deepspeed.runtime.zero.utils.ZERO_SUPPORTED_OPTIMIZERS.append(type(self.optimizer))
        objective = Objective(self.model, DTYPES[setup.precision], config.optim.z_loss, end_id)
        if setup.compile:
            objective.score = torch.compile(objective.score, dynamic=False)
        with explaining_refusals(config):
            self.deepspeed, *_ = deepspeed.initialize(model=objective, optimizer=self.optimizer, config=settings)
        if group.world_size == 1 and setup.zero_stage == 0:
            self.deepspeed.enable_backward_allreduce = False  # it would copy every gradient twice, for nothing
        self.shards = find_shards(self.model, self.deepspeed.optimizer, setup.zero_stage, group)
        check_shards(self.shards, self.model, group)
        matrices = [shard for shard in self.shards if is_left_to_muon(config.optim, shard.name, shard.shape)]
        is_narrow = setup.precision != "fp32" and is_native("bf16", group.device)
        momentum, dtype = partial(self.moment, name="momentum_buffer"), DTYPES["bf16" if is_narrow else "fp32"]
        self.muon = Muon(config.optim, matrices, momentum, group, setup.zero_stage > 0, dtype)

    @torch.no_grad()
    def _fill(self, weights: WeightSource) -> None:
        parameter: Any
        for name, parameter in self.model.named_parameters():
            if self.setup.zero_stage == 3:
                start, size = stage3_range(parameter, self.group.rank)
                parameter.ds_tensor.zero_()  # the padding counts in DeepSpeed's overflow check
                parameter.ds_tensor[:size] = weights(name, tuple(parameter.ds_shape)).view(-1)[start : start + size]
                parameter.ds_secondary_tensor = None  # ZeRO++'s second copy still has the constructor's values
            else:
                parameter.copy_(weights(name, tuple(parameter.shape)))

    def micro_batches(self, rows: np.ndarray) -> tuple[Tensor, ...]:
        """On the host. Pinned for a GPU, so that the copy to it does not wait."""
        tokens = torch.from_numpy(rows)
        return (tokens.pin_memory() if self.group.device.type == "cuda" else tokens).split(self.micro_batch_size)

    def forward(self, rows: Tensor, is_last: bool) -> tuple[Tensor, Tensor]:
        """A micro-batch's mean cross-entropy and objective. The ranks' gradients are averaged after the last."""
        self.deepspeed.set_gradient_accumulation_boundary(is_last)
        cross_entropy, objective = self.deepspeed(rows) / rows[:, 1:].numel()
        return cross_entropy.detach(), objective

    def backward(self, loss: Tensor) -> None:
        self.deepspeed.backward(loss)

    def local_grad_squares(self) -> Tensor:
        return self.local_squares(lambda shard: shard.grad())

    def local_squares(self, part: Callable[[Shard], Tensor]) -> Tensor:
        return local_squares(self.shards, part, self.group.device)

    def step(self, lr: float, grad_factor: float | None) -> None:
        """Update with the gradients times `grad_factor`, or drop them if it is None."""
        for param_group in self.optimizer.param_groups:
            param_group["lr"] = lr * param_group["lr_scale"]
        self.optimizer.grad_factor = grad_factor
        if grad_factor is not None:
            self.muon.step(lr, grad_factor, self.config.model.width_ratio)
        self.deepspeed.step()

    def moment(self, shard: Shard, name: str) -> Tensor:
        """A shard of an optimizer state, which is made, as zeros, if no step has made it yet."""
        state = self.optimizer.state[shard.master]
        if name not in state:
            state[name] = torch.zeros_like(shard.master, requires_grad=False)
        if "step" not in state and self.config.optim.name != "sgd":
            fused = self.optimizer.defaults.get("fused")
            state["step"] = torch.zeros((), device=shard.master.device if fused else "cpu")
        return shard.within(state[name])

    def set_updates(self, count: int) -> None:
        """Tell Adam how many updates its moments hold, for its bias correction."""
        for state in self.optimizer.state.values():
            if "step" in state:
                state["step"].fill_(count)

    @contextmanager
    def inference(self, eager: bool = False) -> Iterator[None]:
        """No gradients and no dropout. Every rank must make the same forward passes."""
        uncompiled = torch.compiler.set_stance("force_eager") if eager and self.setup.compile else nullcontext()
        self.deepspeed.eval()
        with torch.no_grad(), uncompiled:
            yield
        self.deepspeed.train()

    def fingerprint(self) -> Fingerprint | None:
        with self.inference(eager=True):
            return Fingerprint.take(self.model, partial(self.deepspeed, in_fp32=True))

    def check(self, fingerprint: Fingerprint, source: object) -> None:
        with self.inference(eager=True):
            fingerprint.check(self.model, source, partial(self.deepspeed, in_fp32=True))

    def continue_tokens(self, prompt: list[int], count: int) -> list[int]:
        def next_logits(tokens: list[int]) -> Tensor:
            return self.deepspeed(torch.tensor([tokens[-self.config.model.seq_len :]]), logits_only=True)[0, -1]

        with self.inference(eager=True):
            return list(sample(next_logits, prompt, count, Sampling()))

    def evaluate(self, rows: np.ndarray) -> float:
        """Mean loss per scored token of `rows`, which every rank passes alike."""
        # Padded to whole micro-batches on every rank: ZeRO 3 gathers in step, and one shape compiles once.
        per_round = self.micro_batch_size * self.group.world_size
        padded = np.full((math.ceil(len(rows) / per_round) * per_round, rows.shape[1]), PADDING, np.int64)
        padded[: len(rows)] = rows
        total = torch.zeros((), dtype=torch.float64, device=self.group.device)
        with self.inference():
            for micro_batch in self.micro_batches(padded[self.group.rank :: self.group.world_size].copy()):
                total += self.deepspeed(micro_batch)[0]
        return self.group.sum(total).item() / int((rows[:, 1:] != PADDING).sum())
