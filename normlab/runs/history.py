"""What the verdict, the post-mortem and the report need of metrics.jsonl, in a few bytes a step."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from normlab.common.storage import Json

KEPT_MEASURES = (
    "grad_norm",
    "update_ratio",
    "residual_rms",
    "residual_max",
    "token_similarity",
    "attention_logit_max",
    "attention_entropy",
)


class History:
    def __init__(self, unigram_loss: float, rows: Iterable[Json] = (), bigram_loss: float | None = None) -> None:
        self.bigram_loss = bigram_loss
        self.unigram_loss = unigram_loss  # of the validation tokens
        self._losses, self._baselines = array("d"), array("d")
        self.skipped: dict[int, str] = {}
        self.monitored_steps: list[int] = []
        self._layers: dict[str, list[np.ndarray]] = defaultdict(list)
        for row in rows:
            self.add(row)

    def __len__(self) -> int:
        return len(self._losses)

    def add(self, row: Json) -> None:
        self._losses.append(math.nan if row["loss"] is None else row["loss"])
        self._baselines.append(row.get("batch_unigram_loss") or self.unigram_loss)
        if row.get("skipped"):
            self.skipped[row["step"]] = row["skipped"]
        if "layer_grad_norm" in row:
            self.monitored_steps.append(row["step"])
            for name in KEPT_MEASURES:
                if f"layer_{name}" in row:
                    self._layers[name].append(np.array(row[f"layer_{name}"], np.float64))

    @property
    def losses(self) -> np.ndarray:
        """NaN where the loss was not finite."""
        return np.array(self._losses)

    @property
    def relative_losses(self) -> np.ndarray:
        """Each loss over the unigram loss of its own batch, which removes much of the noise between batches."""
        return self.losses / np.array(self._baselines)

    def layers(self, name: str) -> np.ndarray:
        """A measure as (monitored step, block), with NaN where it was not finite. Empty if it was not taken."""
        return np.array(self._layers[name]) if self._layers[name] else np.empty((0, 0))
