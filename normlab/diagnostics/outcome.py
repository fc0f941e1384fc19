"""From a run's history to what its summary says of it."""

import math
from dataclasses import replace

from normlab.common.storage import Json, strict
from normlab.configs.schema import RunConfig
from normlab.diagnostics import first_rule, post_mortem
from normlab.diagnostics.verdict import RULE_VERSION as RULE_VERSION
from normlab.diagnostics.verdict import judge_curve
from normlab.runs.folder import RunFolder
from normlab.runs.history import History
from normlab.runs.records import Summary


def conclude(
    history: History, folder: RunFolder, config: RunConfig | None, val_loss: float | None, gave_up: bool, precision: str
) -> Json:
    """The summary's verdict and post-mortem.

    normlab's own runs always end with an evaluation, so there a `val_loss` of None was not finite. Another trainer's
    run has no `config`, and its None was not measured.
    """
    if val_loss is None and config:
        val_loss = math.nan
    warmup_steps = config.schedule.warmup_steps if config else 0
    verdict = judge_curve(
        replace(history.curve(), val_loss=val_loss, warmup_steps=warmup_steps, stopped_non_finite=gave_up)
    )
    findings = None
    if verdict.name not in ("stable", None):
        findings = post_mortem.examine(
            history, str(verdict.name), config or RunConfig(), precision, folder.checkpoint_steps()
        )
    return {
        "verdict": verdict.name,
        "verdict_reason": verdict.reason,
        "verdict_rule": RULE_VERSION,
        "post_mortem": findings,
    }


def rejudged(folder: RunFolder, history: History | None = None, config: RunConfig | None = None) -> Summary:
    """A stored run's summary, with its verdict and post-mortem by today's rule. The folder is only read.

    A caller that has read the `history` or the `config` passes it, to save the time. A run that is not done, or whose
    metrics are incomplete, keeps what it has.
    """
    summary = folder.summary()
    is_outdated = (summary.verdict_rule or RULE_VERSION) < RULE_VERSION
    if summary.status not in ("finished", "pruned") or not is_outdated:
        return summary
    if history is None:
        history = History(summary.unigram_loss, folder.metrics(), summary.bigram_loss)
    if not len(history) or history.steps[-1] != summary.steps:
        return summary
    config = config or folder.config()
    findings = conclude(history, folder, config, summary.val_loss, False, summary.precision or "fp32")
    return Summary(summary | strict(findings))


class TroubleTracker:
    """The steps at which the loss began to spike or to climb. Steps that are settled are not searched again."""

    def __init__(self) -> None:
        self._troubles: list[int] = []
        self._settled_steps = 0

    def troubles(self, history: History) -> list[int]:
        settled = [step for step in self._troubles if step <= self._settled_steps]
        self._troubles = settled + first_rule.find_troubles(history, self._settled_steps)
        self._settled_steps = max(len(history) - 2 * first_rule.LEVEL_STEPS, 0)
        return self._troubles
