"""Everything that a run writes but its checkpoints. Every rank keeps the history; only the main rank writes."""

import itertools
import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from normlab.common.command import NO_ROOM, progress_bar
from normlab.common.errors import InputError, Interruption
from normlab.common.memory import peak_memory_mb
from normlab.common.storage import Json, atomic_file, strict, sync
from normlab.diagnostics import outcome
from normlab.hf.pretrained import tokenizer_to_keep
from normlab.runs.board import Board
from normlab.runs.folder import RunFolder
from normlab.runs.history import History
from normlab.runs.provenance import record_start
from normlab.runs.records import MetricsRow, Summary
from normlab.training.preflight import Job

log = logging.getLogger(__name__)


class EarlierSteps(NamedTuple):
    """The steps that are taken already, and the run whose record has them."""

    folder: RunFolder
    steps: int

    def rows(self) -> Iterator[MetricsRow]:
        return itertools.islice(self.folder.metrics(), self.steps)


class Recorder:
    def __init__(self, job: Job, writes: bool, facts: Json, past: EarlierSteps) -> None:
        self.job = job
        self.folder = job.folder
        self.writes = writes
        self.facts = facts
        self.history = History(facts["unigram_loss"], bigram_loss=facts.get("bigram_loss"))
        self.train_s = 0.0
        self.val_loss: float | None = None
        self._tracker = outcome.TroubleTracker()
        for row in past.rows():
            if row["step"] == len(self.history) + 1:
                self._note(row)
        if len(self.history) < past.steps:
            missing = len(self.history) + 1
            raise InputError(f"{past.folder.metrics_path} lacks step {missing}. Restore it from a copy.")
        if writes:
            self._open(past)

    def _open(self, earlier: EarlierSteps) -> None:
        folder = self.folder
        config = self.job.config
        record_start(folder, self.facts, earlier.steps)  # first, so that its refusal leaves a verdict as it is
        if not earlier.steps:
            self._keep_abandoned_metrics()
        self.summarise("running")
        folder.write_config(config)
        with tempfile.TemporaryDirectory() as scratch:
            tokenizer_to_keep(config, self.job.corpus.tokenizer).save(Path(scratch))
            files = {f"tokenizer/{path.name}": path.read_bytes() for path in Path(scratch).iterdir()}
        for name, content in files.items():
            folder.output.write(name, content)
        if not earlier.steps:
            folder.output.remove("tokenizer/*", keep=files)
        self.board = Board(folder.tensorboard_path, config, earlier.steps, folder.output)
        folder.output.claim(folder.metrics_path.name)
        with atomic_file(folder.metrics_path) as self.metrics:
            for row in earlier.rows():
                self._write(row)
        self.metrics = folder.metrics_path.open("ab")
        self.bar = progress_bar(folder.path.name, total=config.train.steps, initial=earlier.steps, unit="step")

    def _keep_abandoned_metrics(self) -> None:
        """A run that starts again, since it has no checkpoint, may not repeat what it did."""
        folder = self.folder
        if folder.exists() and folder.summary()["steps"] and folder.metrics_path.is_file():
            name = f"metrics-abandoned-{len(list(folder.path.glob('metrics-abandoned-*'))) + 1}.jsonl"
            folder.output.write(name, folder.metrics_path.read_bytes())
            log.warning(f"{folder.path} has no checkpoint, so it starts again. Its metrics so far are kept as {name}.")

    def add(self, row: Json) -> None:
        row = strict(row)
        self._note(row)
        if self.writes:
            self._write(row)
            self.metrics.flush()
            shown = {"loss": row["loss"], "val": self.val_loss}
            self.bar.set_postfix_str(" ".join(f"{k} {v:.3f}" for k, v in shown.items() if v is not None), refresh=False)
            with suppress(OSError):  # nobody may be reading any more
                self.bar.update()

    def _write(self, row: Json) -> None:
        self.metrics.write(json.dumps(row, separators=(",", ":")).encode() + b"\n")
        self.board.add(row)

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

    def troubles(self) -> list[int]:
        return self._tracker.troubles(self.history)

    def finish(self, gave_up: bool) -> Summary:
        config = self.job.config
        if gave_up:
            self.val_loss = None
            self.flush()
        findings = outcome.conclude(self.history, self.folder, config, self.val_loss, gave_up, self.facts["precision"])
        status = "finished" if gave_up or len(self.history) == config.train.steps else "pruned"
        return self.summarise(status, **findings)

    def summarise(self, status: str, **fields: object) -> Summary:
        steps = len(self.history)
        config = self.job.config
        summary = {
            "status": status,
            "verdict": None,
            "verdict_reason": None,
            "verdict_rule": outcome.RULE_VERSION,
            "steps": steps,
            "val_loss": self.val_loss,
            "initial_loss": float(self.history.losses[0]) if steps else None,
            "skipped_steps": len(self.history.skipped),
            "train_s": self.train_s,
            "tokens_per_s": steps * config.train.batch_size * config.model.seq_len / self.train_s if steps else None,
            "peak_memory_mb": peak_memory_mb(),
            **self.facts,
            **fields,
        }
        if self.writes:
            self.folder.write_summary(summary)
        return Summary(strict(summary))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if not self.writes:
            return
        for part in (self.bar, self.board, self.metrics):
            with suppress(OSError):
                part.close()
        if error:
            is_outside = isinstance(error, Interruption | KeyboardInterrupt) or getattr(error, "errno", 0) in NO_ROOM
            with suppress(OSError):  # on a full disk, the error in hand says more
                self.summarise("interrupted" if is_outside else "crashed", error=f"{type(error).__name__}: {error}")
