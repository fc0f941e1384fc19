"""One optimizer step, from its batch to its line in metrics.jsonl."""

import logging
import math
import time
from contextlib import nullcontext

import torch

from normlab.configs.storage import Json
from normlab.data.batches import mean_unigram_loss
from normlab.model.init import derive_seed
from normlab.training.engine import Engine
from normlab.training.guard import Guard
from normlab.training.kernel import KernelWatch
from normlab.training.monitor import Monitor
from normlab.training.preflight import Job
from normlab.training.schedules import learning_rate

log = logging.getLogger(__name__)


class Stepper:
    def __init__(self, job: Job, engine: Engine, guard: Guard) -> None:
        self.config, self.batches, self.engine, self.guard = job.config, job.batches, engine, guard
        self.unigram_losses = job.corpus.unigram_losses()
        self.monitor = Monitor(engine.model, engine.group.device)
        self.kernel = KernelWatch(job.config.model, engine.setup)

    def take(self, step: int) -> Json:
        started = time.perf_counter()
        config, engine, guard, group = self.config, self.engine, self.guard, self.engine.group
        monitored = self._is_monitored(step)
        if config.model.dropout or config.model.attention_drop_rate:
            torch.manual_seed(derive_seed(config.train.seed, step, group.rank))  # so no RNG state needs saving

        rows = self.batches.rows(step, group.rank, group.world_size)
        micro_batches = engine.micro_batches(rows)
        means = torch.tensor([0.0, mean_unigram_loss(rows, self.unigram_losses)], dtype=torch.float64)
        means = means.to(group.device, non_blocking=True)
        for number, micro_batch in enumerate(micro_batches, 1):
            with self.monitor.watching() if monitored else nullcontext(), self.kernel.watching():
                loss = engine.forward(micro_batch, is_last=number == len(micro_batches))
            engine.backward(loss * guard.loss_scale)
            means[0] += loss.detach() / len(micro_batches)

        # The step's one exchange and one host sync. From here on, every rank has the same numbers.
        totals = group.sum(torch.cat([means / group.world_size, engine.local_grad_squares()])).cpu().numpy()
        (mean_loss, unigram_loss), grad_squares = totals[:2].tolist(), totals[2:] / guard.loss_scale**2
        grad_norm, lr = math.sqrt(grad_squares.sum()), learning_rate(config, step)
        skipped = guard.reason_to_skip(step, mean_loss, grad_norm)
        engine.step(lr, None if skipped else guard.grad_factor(grad_norm, config))

        row: Json = {
            "step": step,
            "loss": mean_loss,
            "lr": lr,
            "grad_norm": grad_norm,
            "batch_unigram_loss": unigram_loss,
        }
        if guard.fp16_scale:
            row["loss_scale"] = guard.loss_scale
        if skipped:
            row["skipped"] = skipped
            log.warning(f"Step {step} was skipped ({skipped}): loss {mean_loss:.4g}, gradient norm {grad_norm:.4g}.")
        guard.count(skipped)
        if monitored:
            row |= self.monitor.read(group, [shard.name for shard in engine.shards], grad_squares)
        return row | {"step_s": time.perf_counter() - started}

    def _is_monitored(self, step: int) -> bool:
        """A collapse can be over in ten steps, so the start and the steps after an alarm are all looked at."""
        monitor = self.config.monitor
        if not monitor.every:
            return False
        after_alarm = step - self.guard.last_alarm <= monitor.first_steps  # the start counts as an alarm at step 0
        return after_alarm or step % monitor.every == 0 or step == self.config.train.steps
