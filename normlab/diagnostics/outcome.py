"""From a run's history to what its summary says of it."""

from normlab.common.storage import Json
from normlab.configs.schema import RunConfig
from normlab.diagnostics import first_rule, post_mortem
from normlab.runs.folder import RunFolder
from normlab.runs.history import History

RULE_VERSION = first_rule.RULE_VERSION


def conclude(
    history: History, folder: RunFolder, config: RunConfig | None, val_loss: float | None, gave_up: bool, precision: str
) -> Json:
    """The summary's verdict and post-mortem. Another trainer's run has no `config`, and may have no `val_loss`."""
    config = config or RunConfig()
    name, reason = first_rule.judge(history, None if gave_up else val_loss, config.schedule.warmup_steps)
    findings = None
    if name not in ("stable", None):
        findings = post_mortem.examine(history, str(name), config, precision, folder.checkpoint_steps())
    return {"verdict": name, "verdict_reason": reason, "verdict_rule": RULE_VERSION, "post_mortem": findings}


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
