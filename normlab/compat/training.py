"""The released engine, guard and stepper, on top of `TrainState` and `Trainer`."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from normlab.common.storage import Json
from normlab.configs.schema import ModelConfig, OptimConfig, RunConfig
from normlab.data.tokenizer import Tokenizer
from normlab.diagnostics.alarms import SpikeDetector
from normlab.model.decoder import Decoder
from normlab.model.init import InitialWeights, describe_parameters
from normlab.model.roles import ParameterInfo, describe
from normlab.runs.folder import RunFolder
from normlab.runs.stored_tensors import Checkpoint
from normlab.training import evaluation
from normlab.training.checkpoints import CheckpointWriter
from normlab.training.footprint import Footprint
from normlab.training.group import Group
from normlab.training.loader import split_rows
from normlab.training.optim import muon, optimizers
from normlab.training.optim.clipping import clip_factor
from normlab.training.optim.loss_scale import LossScaler
from normlab.training.optim.skipping import MAX_BAD_STEPS, StepFilter
from normlab.training.preflight import Job
from normlab.training.restoring import load_rest
from normlab.training.state import TrainState
from normlab.training.step import Trainer
from normlab.training.stopping import StopRequest
from normlab.training.zero import shards as zero_shards
from normlab.training.zero.engine import WeightSource

BRANCH_OUTPUTS = ("out", "down")


@dataclass
class Guard:
    fp16_scale: float | None = None
    good_steps: int = 0
    bad_steps: int = 0
    updates: int = 0
    last_alarm: int = 0
    recent_losses: list[float] = field(default_factory=list)
    recent_grad_norms: list[float] = field(default_factory=list)

    @property
    def loss_scale(self) -> float:
        return LossScaler(self.fp16_scale).scale

    @property
    def gave_up(self) -> bool:
        return self.bad_steps >= MAX_BAD_STEPS

    def reason_to_skip(self, step: int, loss: float, grad_norm: float, skip_spikes: bool) -> str | None:
        step_filter = StepFilter(SpikeDetector(self.recent_losses, self.recent_grad_norms), last_alarm=self.last_alarm)
        reason = step_filter.reason_to_skip(step, loss, grad_norm, self.loss_scale, skip_spikes)
        vars(self).update(asdict(step_filter.spikes), last_alarm=step_filter.last_alarm)
        return reason

    def grad_factor(self, grad_norm: float, clip: float | None) -> float:
        return clip_factor(grad_norm, clip) / self.loss_scale

    def count(self, skipped: str | None) -> None:
        scaler = LossScaler(self.fp16_scale, self.good_steps)
        scaler.update(skipped)
        vars(self).update(asdict(scaler))
        self.bad_steps = self.bad_steps + 1 if skipped == "non_finite" else 0
        self.updates += skipped is None


class Engine:
    """What it lacks is the `ZeroEngine`'s."""

    def __init__(
        self, config: RunConfig, tokenizer: Tokenizer, micro_batch_size: int, group: Group, weights: WeightSource
    ) -> None:
        self.state = TrainState.build(config, tokenizer, micro_batch_size, group, weights)
        self.optimizer = self.state.optimizer.torch_optimizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.state.engine, name)

    def micro_batches(self, rows: np.ndarray) -> tuple[Tensor, ...]:
        return split_rows(rows, self.micro_batch_size, self.group.device)

    def forward(self, rows: Tensor, is_last: bool) -> tuple[Tensor, Tensor]:
        return self.state.engine.forward(rows, is_last)

    def backward(self, loss: Tensor) -> None:
        self.state.engine.backward(loss)

    def local_grad_squares(self) -> Tensor:
        return self.state.engine.local_grad_squares()

    def local_squares(self, part: Callable[[zero_shards.Shard], Tensor]) -> Tensor:
        return self.state.engine.local_squares(part)

    def inference(self, eager: bool = False) -> Any:
        return self.state.engine.inference(eager)

    def step(self, lr: float, grad_factor: float | None) -> None:
        if grad_factor is not None:
            self.scale_gradients(grad_factor)
            self.state.optimizer.step(lr)
        self.finish_step()

    def moment(self, shard: zero_shards.Shard, name: str) -> Tensor:
        return self.state.optimizer.moment(shard, name)

    def set_updates(self, count: int) -> None:
        self.state.optimizer.updates = count
        for state in self.optimizer.state.values():
            if "step" in state:
                state["step"].fill_(count)

    def continue_tokens(self, prompt: list[int], count: int) -> list[int]:
        return evaluation.continue_tokens(self.state.engine, prompt, count)

    def evaluate(self, rows: np.ndarray) -> float:
        return evaluation.mean_loss(self.state.engine, rows)


class Stepper(Trainer):
    def __init__(self, job: Job, engine: Engine, guard: Guard, stop: StopRequest) -> None:
        super().__init__(job, engine.state, stop)
        self.engine = engine
        self.guard = guard
        self.unigram_losses = self.loader.unigram_losses
        self.restart_clock()

    def restart_clock(self) -> None:
        self._clock = time.perf_counter()

    def take(self, step: int) -> Json:
        self.state.load_counters(asdict(self.guard))
        row = self.step(step)
        vars(self.guard).update(self.state.counters())
        row["step_s"] = time.perf_counter() - self._clock
        self.restart_clock()
        return row


def save_checkpoint(engine: Engine, guard: Guard, folder: RunFolder, step: int, troubles: list[int]) -> None:
    engine.state.load_counters(asdict(guard))
    CheckpointWriter(engine.state, folder).save(step, troubles)


def restore_optimizer(engine: Engine, checkpoint: Checkpoint) -> Guard:
    load_rest(engine.state, checkpoint)
    return Guard(**engine.state.counters())


def is_block_matrix(name: str, shape: Sequence[int]) -> bool:
    return name.startswith("blocks.") and len(shape) > 1


def _by_name(name: str, shape: Sequence[int]) -> ParameterInfo:
    return ParameterInfo(name, tuple(shape), "matrix" if is_block_matrix(name, shape) else None, None, None)


def is_left_to_muon(config: OptimConfig, name: str, shape: Sequence[int]) -> bool:
    return optimizers.takes_muon(config, _by_name(name, shape))


def moments_of(config: OptimConfig, name: str, shape: Sequence[int]) -> tuple[str, ...]:
    return optimizers.moment_names(config, _by_name(name, shape))


class Gate(torch.optim.Optimizer):
    grad_factor: float | None = 1.0

    def step(self, closure: Any = None) -> Any:
        if self.grad_factor is None:
            return
        every_group = self.param_groups
        self.param_groups = [group for group in every_group if not group["left_to_muon"]]
        for parameter in (each for group in self.param_groups for each in group["params"]):
            if parameter.grad is not None:
                parameter.grad.mul_(self.grad_factor)
        super().step()
        self.param_groups = every_group


def build_optimizer(config: OptimConfig, model: Decoder) -> Gate:
    run = RunConfig.model_construct(optim=config, model=model.config)
    pairs = list(zip(describe(model).values(), model.parameters(), strict=True))
    groups = []
    for is_muons in (False, True):
        chosen = [pair for pair in pairs if optimizers.takes_muon(config, pair[0]) == is_muons]
        groups += [group | {"left_to_muon": is_muons} for group in optimizers.parameter_groups(run, chosen)]
    kind, options = optimizers.torch_optimizer_of(config)
    return type(kind.__name__, (Gate, kind), {})(groups, **options)


class Shard(zero_shards.Shard):
    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        start: int,
        size: int,
        master: Tensor,
        offset: int,
        grad: Callable[[], Tensor],
        counts: bool = True,
    ) -> None:
        super().__init__(_by_name(name, shape), start, size, master, offset, grad, counts)


def find_shards(model: nn.Module, zero: Any, stage: int, group: Group) -> list[zero_shards.Shard]:
    infos = describe(model)
    for name, parameter in model.named_parameters():
        infos[name] = replace(infos[name], shape=tuple(getattr(parameter, "ds_shape", parameter.shape)))
    return zero_shards.find_shards(model, zero, stage, group, infos)


class Muon(muon.Muon):
    def __init__(
        self,
        config: OptimConfig,
        shards: list[zero_shards.Shard],
        momentum: Callable[[zero_shards.Shard], Tensor],
        group: Group,
        is_sharded: bool,
        dtype: torch.dtype,
    ) -> None:
        self._grad_factor = 1.0

        def scaled(shard: zero_shards.Shard) -> zero_shards.Shard:
            fields: Json = vars(shard) | {"grad": lambda: shard.grad() * self._grad_factor}
            return zero_shards.Shard(**fields)

        super().__init__(config, list(map(scaled, shards)), group.world_size if is_sharded else 1, group.device, dtype)
        vars(self)["momentum"] = momentum

    def step(self, lr: float, grad_factor: float = 1.0, width_ratio: float = 1.0) -> None:
        self._grad_factor = grad_factor
        self.width_ratio = width_ratio
        super().step(lr)


def initial_tensor(config: ModelConfig, seed: int, name: str, shape: Sequence[int]) -> Tensor:
    untied = config.model_copy(update={"tie_embeddings": False})  # so that the head has an entry
    return InitialWeights(config, _described(untied.model_dump_json()), seed)(name, shape)


@lru_cache(maxsize=1)
def _described(config: str) -> dict[str, ParameterInfo]:
    return describe_parameters(ModelConfig.model_validate_json(config), 1)


def lowest_stage_that_fits(config: RunConfig, params: int, world_size: int, memory: int, on_gpu: bool) -> int:
    footprint = Footprint(config, config.data.vocab_size, "cuda" if on_gpu else "cpu", "fp32", world_size)
    footprint.params = params
    footprint.moments = 2 * params
    return footprint.lowest_stage(1, memory)
