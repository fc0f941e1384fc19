"""One optimizer step, from its batch to its line in metrics.jsonl."""

import logging
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from normlab.configs.storage import Json
from normlab.data.batches import mean_unigram_loss
from normlab.model.init import derive_seed
from normlab.training.engine import Engine
from normlab.training.guard import Guard
from normlab.training.kernel import KernelWatch
from normlab.training.monitor import Monitor
from normlab.training.parameter_measures import ParameterMeasures
from normlab.training.preflight import Job
from normlab.training.schedules import learning_rate
from normlab.training.stopping import StopRequest

log = logging.getLogger(__name__)


class Stepper:
    def __init__(self, job: Job, engine: Engine, guard: Guard, stop: StopRequest) -> None:
        self.config, self.batches, self.engine, self.guard = job.config, job.batches, engine, guard
        self.unigram_losses = job.corpus.unigram_losses()
        self.monitor = Monitor(engine.model, engine.group)
        self.measures = ParameterMeasures({s.name: s.shape for s in engine.shards}, job.config.model.n_layer)
        self.kernel = KernelWatch(job.config.model, engine.setup)
        self.stop, self.must_stop = stop, False
        self._loader = ThreadPoolExecutor(1)
        self._loading: dict[int, Future] = {}
        self.restart_clock()

    def restart_clock(self) -> None:
        """A step is timed from the end of the one before, so that logging counts; evaluating and saving do not."""
        self._clock = time.perf_counter()

    def take(self, step: int) -> Json:
        config, engine, guard, group = self.config, self.engine, self.guard, self.engine.group
        watched = self._is_monitored(step) and not engine.setup.compile  # hooks cannot see into a compiled block
        self._seed_dropout(step)

        micro_batches, unigram_loss = self._batch(step)
        means = torch.tensor([0.0, unigram_loss, self.stop.is_due()], dtype=torch.float64)
        means = means.to(group.device, non_blocking=True)
        for first_row, micro_batch in micro_batches.items():
            with self.monitor.watching(first_row) if watched else nullcontext(), self.kernel.watching():
                cross_entropy, objective = engine.forward(micro_batch, is_last=first_row == max(micro_batches))
            engine.backward(objective * guard.loss_scale)
            means[0] += cross_entropy / len(micro_batches)

        # The step's one exchange and one host sync. From here on, every rank has the same numbers.
        totals = group.sum(torch.cat([means / group.world_size, engine.local_grad_squares()])).cpu().numpy()
        (loss, unigram_loss, stops), grad_squares = totals[:3].tolist(), totals[3:] / guard.loss_scale**2
        self.must_stop = stops > 0
        grad_norm, lr = math.sqrt(grad_squares.sum()), learning_rate(config, step)
        row: Json = {"step": step, "loss": loss, "lr": lr, "grad_norm": grad_norm, "batch_unigram_loss": unigram_loss}
        if guard.fp16_scale:
            row["loss_scale"] = guard.loss_scale
        skipped = guard.reason_to_skip(step, loss, grad_norm, config.optim.skip_spikes)
        if skipped:
            row["skipped"] = skipped
            log.warning(f"Step {step} was skipped ({skipped}): loss {loss:.4g}, gradient norm {grad_norm:.4g}.")
        grad_factor = None if skipped else guard.grad_factor(grad_norm, config.optim.clip)
        guard.count(skipped)

        if self._is_monitored(step):  # asked again, for this very step may have raised an alarm
            if not watched:
                self._replay_under_the_monitor(step, micro_batches)
            row |= self.measures.of_gradients(grad_squares) | self.monitor.read()
            row |= self.measures.of_weights(*self._measured_update(lr, grad_factor))
        else:
            engine.step(lr, grad_factor)
        started = self._clock
        self.restart_clock()
        return row | {"step_s": self._clock - started}

    def _batch(self, step: int) -> tuple[dict[int, Tensor], float]:
        """The next step's is read from the disk while this one runs."""
        mine = self._loading.pop(step, None) or self._loader.submit(self._load, step)
        batch = mine.result()
        self._loading[step + 1] = self._loader.submit(self._load, step + 1)
        return batch

    def _load(self, step: int) -> tuple[dict[int, Tensor], float]:
        """This rank's micro-batches by their first row in the global batch, and their unigram loss."""
        engine, rank = self.engine, self.engine.group.rank
        if engine.group.device.type == "cuda":
            torch.cuda.set_device(engine.group.device)  # a thread starts on GPU 0, and would pin through it
        rows = self.batches.rows(step, rank, engine.group.world_size)
        first_rows = range(rank * len(rows), (rank + 1) * len(rows), engine.micro_batch_size)
        micro_batches = dict(zip(first_rows, engine.micro_batches(rows), strict=True))
        return micro_batches, mean_unigram_loss(rows, self.unigram_losses)

    def _is_monitored(self, step: int) -> bool:
        """A collapse can be over in ten steps, so the start and the steps after an alarm are all looked at."""
        monitor = self.config.monitor
        if not monitor.every:
            return False
        after_alarm = step - self.guard.last_alarm <= monitor.first_steps  # the start counts as an alarm at step 0
        return after_alarm or step % monitor.every == 0 or step == self.config.train.steps

    def _seed_dropout(self, step: int) -> None:
        """By the step, so that no random state needs saving."""
        if self.config.model.dropout or self.config.model.attention_drop_rate:
            torch.manual_seed(derive_seed(self.config.train.seed, step, self.engine.group.rank))

    def _replay_under_the_monitor(self, step: int, micro_batches: dict[int, Tensor]) -> None:
        """With the dropout that an eager step has."""
        self._seed_dropout(step)
        with self.engine.inference(eager=True):
            self.engine.model.train()
            for first_row, micro_batch in micro_batches.items():
                with self.monitor.watching(first_row):
                    self.engine.deepspeed(micro_batch)

    def _measured_update(self, lr: float, grad_factor: float | None) -> np.ndarray:
        """Take the step, and return each parameter's sum of squares before it, and that of its change."""
        engine = self.engine
        before = {shard.name: shard.within(shard.master).clone() for shard in engine.shards if shard.counts}
        engine.step(lr, grad_factor)
        weights = engine.local_squares(lambda shard: before[shard.name])
        updates = engine.local_squares(lambda shard: before[shard.name].sub_(shard.within(shard.master)))
        return engine.group.sum(torch.stack([weights, updates])).cpu().numpy()
