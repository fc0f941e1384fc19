"""The loss, in the run's precision."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normlab.data.batches import PADDING
from normlab.model.decoder import Decoder


class Objective(nn.Module):
    """Rows of seq_len + 1 tokens to the summed cross-entropy of each token given those before it."""

    def __init__(self, model: Decoder, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.model, self.dtype = model, dtype

    def forward(self, rows: Tensor) -> Tensor:
        # Inside the module, because DeepSpeed turns off an autocast that it finds around the engine.
        # The cache of cast weights would hold the whole model under ZeRO 3.
        with torch.autocast(rows.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False):
            logits = self.model(rows[:, :-1].clamp(min=0))
        return F.cross_entropy(
            logits.flatten(0, 1).float(), rows[:, 1:].flatten(), ignore_index=PADDING, reduction="sum"
        )
