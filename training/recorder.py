"""Everything that a run writes but its checkpoints. Every rank keeps the history; only the main rank writes."""

import itertools
import json
import os
import resource
from typing import Any, Self

from normlab.configs.command import progress_bar
from normlab.configs.storage import Json, strict, sync
from normlab.training import post_mortem, verdict
from normlab.training.board import Board
from normlab.training.history import History
from normlab.training.preflight import Job


class Recorder:
    def __init__(self, job: Job, writes: bool, facts: Json, last_step: int) -> None:
        """Opens the record after `last_step`, the checkpoint that the run goes on from."""
        self.job, self.folder, self.writes, self.facts = job, job.folder, writes, facts
        self.history = History(facts["unigram_loss"])
        self.train_s, self.val_loss = 0.0, None
        for row in itertools.islice(self.folder.metrics(), last_step):
            self._note(row)
        if writes:
            self._open(last_step)

    def _open(self, last_step: int) -> None:
        self.folder.path.mkdir(parents=True, exist_ok=True)
        self.summarise("running")  # first: it marks the folder as ours
        self.folder.write_config(self.job.config)
        self.job.corpus.tokenizer.save(self.folder.tokenizer_path)
        self.metrics = self.folder.metrics_path.open("ab")
        with self.folder.metrics_path.open("rb") as file:
            os.truncate(self.folder.metrics_path, sum(map(len, itertools.islice(file, last_step))))
        self.board = Board(self.folder.tensorboard_path, self.job.config, last_step)
        self.bar = progress_bar(
            self.folder.path.name, total=self.job.config.train.steps, initial=last_step, unit="step"
        )

    def add(self, row: Json) -> None:
        row = strict(row)
        self._note(row)
        if self.writes:
            self.metrics.write(json.dumps(row, separators=(",", ":")).encode() + b"\n")
            self.metrics.flush()
            self.board.add(row)
            shown = {"loss": row["loss"], "val": self.val_loss}
            self.bar.set_postfix_str(" ".join(f"{k} {v:.3f}" for k, v in shown.items() if v is not None), refresh=False)
            self.bar.update()

    def _note(self, row: Json) -> None:
        self.history.add(row)
        self.train_s += row["step_s"]
        self.val_loss = row.get("val_loss", self.val_loss)

    def flush(self) -> None:
        """Before a checkpoint, so that the record never lags behind one."""
        if self.writes:
            sync(self.folder.metrics_path)
            self.board.add_heatmaps(self.history)
            self.board.flush()
            self.summarise("running")

    def finish(self, gave_up: bool) -> Json:
        config = self.job.config
        if gave_up:
            self.val_loss = None
            self.flush()
        name, reason = verdict.judge(self.history, self.val_loss, config.schedule.warmup_steps)
        findings = None
        if name not in ("stable", None):
            checkpoints = self.folder.checkpoint_steps()
            findings = post_mortem.examine(self.history, str(name), config, self.facts["precision"], checkpoints)
        status = "finished" if gave_up or len(self.history) == config.train.steps else "pruned"
        return self.summarise(status, verdict=name, verdict_reason=reason, post_mortem=findings)

    def summarise(self, status: str, **outcome: object) -> Json:
        steps, config = len(self.history), self.job.config
        summary = {
            "status": status,
            "verdict": None,
            "verdict_reason": None,
            "verdict_rule": verdict.RULE_VERSION,
            "steps": steps,
            "val_loss": self.val_loss,
            "initial_loss": float(self.history.losses[0]) if steps else None,
            "skipped_steps": len(self.history.skipped),
            "train_s": self.train_s,
            "tokens_per_s": steps * config.train.batch_size * config.model.seq_len / self.train_s if steps else None,
            "peak_memory_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
            **self.facts,
            **outcome,
        }
        if self.writes:
            self.folder.write_summary(summary)
        return strict(summary)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if not self.writes:
            return
        self.bar.close()
        self.board.close()
        self.metrics.close()
        if isinstance(error, KeyboardInterrupt):
            self.summarise("interrupted")
        elif error:
            self.summarise("crashed", error=f"{type(error).__name__}: {error}")
