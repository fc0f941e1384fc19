"""Everything that a run writes but its checkpoints. Every rank keeps the history; only the main rank writes."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from normlab.common.command import progress_bar
from normlab.common.storage import Json
from normlab.diagnostics import outcome
from normlab.hf.pretrained import tokenizer_to_keep
from normlab.runs.records import Summary
from normlab.runs.wandb_mirror import WandbMirror
from normlab.runs.writer import EarlierSteps as EarlierSteps
from normlab.runs.writer import RunWriter
from normlab.training.preflight import Job


class Recorder(RunWriter):
    """Adds what only normlab's own runs have: a tokenizer, a progress bar and a planned last step."""

    def __init__(
        self, job: Job, writes: bool, facts: Json, past: EarlierSteps, mirror: WandbMirror | None = None
    ) -> None:
        self.job = job
        self.mirror = mirror
        self._tokens_per_step = job.config.batch_tokens
        self._tracker = outcome.TroubleTracker()
        facts["verdict_rule"] = outcome.RULE_VERSION
        super().__init__(job.folder, job.config, facts, past, writes)
        if writes:
            self._write_tokenizer(is_new_run=not past.steps)
            self.bar = progress_bar(job.folder.path.name, total=job.config.train.steps, initial=past.steps, unit="step")

    def _write_tokenizer(self, is_new_run: bool) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            tokenizer_to_keep(self.job.config, self.job.corpus.tokenizer).save(Path(scratch))
            files = {f"tokenizer/{path.name}": path.read_bytes() for path in Path(scratch).iterdir()}
        for name, content in files.items():
            self.folder.output.write(name, content)
        if is_new_run:
            self.folder.output.remove("tokenizer/*", keep=files)

    def add(self, row: Json) -> None:
        super().add(row)
        if self.writes:
            self.bar.set_postfix_str(self._progress(row), refresh=False)
            with suppress(OSError):  # nobody may be reading any more
                self.bar.update()
        if self.mirror:
            self.mirror.add(self.last_row)

    def _progress(self, row: Json) -> str:
        val = "" if self.val_loss is None else f" val {self.val_loss:.3f}"
        speed = self._tokens_per_step / row["step_s"]
        return f"loss {row['loss']:.3f}{val} lr {row['lr']:.2g} grad {row['grad_norm']:.3g} {speed:,.0f} tok/s"

    def summarise(self, status: str, **fields: object) -> Summary:
        summary = super().summarise(status, **fields)
        if self.mirror:
            self.mirror.summarise(dict(summary))
        return summary

    def troubles(self) -> list[int]:
        return self._tracker.troubles(self.history)

    def finish(self, gave_up: bool, is_past_recovery: bool = False) -> Summary:
        """`gave_up`: the steps stayed non-finite."""
        config = self.job.config
        if gave_up:
            self.val_loss = None
        if gave_up or is_past_recovery:
            self.flush()
        findings = outcome.conclude(self.history, self.folder, config, self.val_loss, gave_up, self.facts["precision"])
        if is_past_recovery:
            self.facts["recovery_gave_up"] = True
        status = "finished" if gave_up or is_past_recovery or len(self.history) == config.train.steps else "pruned"
        return self.summarise(status, **outcome.with_recoveries(findings, self.facts))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self.writes:
            with suppress(OSError):
                self.bar.close()
        self.close(error)
