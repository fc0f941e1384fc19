"""A model on the DeepSpeed engine, behaving alike in every ZeRO stage."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from normlab.common import torch_internals
from normlab.common.devices import DTYPES
from normlab.common.storage import Json
from normlab.configs.schema import RunConfig
from normlab.model.decoder import Decoder
from normlab.model.roles import ParameterInfo
from normlab.training.flash_attention import use_flash_attn_if_wanted
from normlab.training.group import Group
from normlab.training.hardware import Setup
from normlab.training.objective import Objective
from normlab.training.zero.config import build_deepspeed_config, explaining_refusals
from normlab.training.zero.shards import Shard, check_shards, fill_weights, find_shards, local_squares

WeightSource = Callable[[str, tuple[int, ...]], Tensor]  # a whole tensor, by name and shape


class NoUpdate(torch.optim.Optimizer):
    """What DeepSpeed steps. The real optimizer has written into the master weights by then."""

    def __init__(self, parameters: Any) -> None:
        super().__init__(parameters, {"lr": 0.0})

    def step(self, closure: Any = None) -> Any:
        pass


class ZeroEngine:
    def __init__(
        self,
        config: RunConfig,
        setup: Setup,
        group: Group,
        parameters: dict[str, ParameterInfo],
        weights: WeightSource,
        micro_batch_size: int,
        end_id: int | None,
    ) -> None:
        """With an `end_id`, attention stays inside the documents that it separates."""
        import deepspeed

        self.config = config
        self.setup = setup
        self.group = group
        self.micro_batch_size = micro_batch_size
        self.params = sum(parameter.size for parameter in parameters.values())
        with explaining_refusals(config):
            settings = build_deepspeed_config(config, setup, micro_batch_size, self.params)

        self.model = self._build_model(settings, vocab_size=parameters["embed.weight"].shape[0])
        fill_weights(self.model, weights, group.rank)
        objective = Objective(self.model, DTYPES[setup.precision], config.optim.z_loss, end_id)
        if setup.compile:
            self._compile(objective)

        if NoUpdate not in deepspeed.runtime.zero.utils.ZERO_SUPPORTED_OPTIMIZERS:
            deepspeed.runtime.zero.utils.ZERO_SUPPORTED_OPTIMIZERS.append(NoUpdate)
        optimizer = NoUpdate(self.model.parameters())
        with explaining_refusals(config):
            self.deepspeed, *_ = deepspeed.initialize(model=objective, optimizer=optimizer, config=settings)
        if group.world_size == 1 and setup.zero_stage == 0:
            self.deepspeed.enable_backward_allreduce = False  # it would copy every gradient twice, for nothing
        self.shards = find_shards(self.model, self.deepspeed.optimizer, setup.zero_stage, group, parameters)
        self.check_shards()

    def _build_model(self, settings: Json, vocab_size: int) -> Decoder:
        import deepspeed

        # zero.Init shards each layer as it is made, so no rank ever holds the whole model.
        is_sharded = self.setup.zero_stage == 3
        with deepspeed.zero.Init(config_dict_or_path=settings, dtype=torch.float32) if is_sharded else nullcontext():
            model = Decoder(self.config.model, vocab_size, self.config.train.activation_checkpointing)
        use_flash_attn_if_wanted(model, self.config, self.setup)
        if is_sharded:  # one gather per block, not one per matrix
            deepspeed.utils.set_z3_leaf_modules(model, list({type(block) for block in model.blocks}))
        return model

    def _compile(self, objective: Objective) -> None:
        torch_internals.allow_recompiles(8 + 2 * self.config.model.n_layer)  # past the limit, blocks would run eagerly
        for block in self.model.blocks:
            # Only `forward`: hooks on the block, ZeRO's among them, stay outside the graph.
            block.forward = torch.compile(block.forward)
        objective.score = torch.compile(objective.score, dynamic=False)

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

    def scale_gradients(self, factor: float) -> None:
        if factor != 1:
            torch_internals.multiply_all([shard.grad() for shard in self.shards if shard.size], factor)

    def finish_step(self) -> None:
        """Hands the master weights to the model on every rank, and clears the gradients."""
        self.deepspeed.step()

    def check_shards(self) -> None:
        check_shards(self.shards, self.model, self.group)

    @contextmanager
    def inference(self, eager: bool = False) -> Iterator[None]:
        """No gradients and no dropout. Every rank must make the same forward passes."""
        uncompiled = torch.compiler.set_stance("force_eager") if eager and self.setup.compile else nullcontext()
        self.deepspeed.eval()
        with torch.no_grad(), uncompiled:
            yield
        self.deepspeed.train()

    def summed_loss(self, rows: Tensor) -> Tensor:
        return self.deepspeed(rows)[0]

    def logits(self, tokens: Tensor, in_fp32: bool = False) -> Tensor:
        return self.deepspeed(tokens, logits_only=True, in_fp32=in_fp32)
