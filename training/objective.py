"""The loss, in the run's precision."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normlab.data.batches import PADDING
from normlab.model.decoder import Decoder


class Objective(nn.Module):
    def __init__(self, model: Decoder, dtype: torch.dtype = torch.float32, z_loss: float = 0.0) -> None:
        super().__init__()
        self.model, self.dtype, self.z_loss = model, dtype, z_loss

    def forward(self, rows: Tensor, logits_only: bool = False) -> Tensor:
        """For rows of seq_len + 1 tokens: the summed cross-entropy, and the sum that is minimised."""
        # Inside the module, because DeepSpeed turns off an autocast that it finds around the engine.
        # The cache of cast weights would hold the whole model under ZeRO 3.
        with torch.autocast(rows.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False):
            logits = self.model(rows if logits_only else rows[:, :-1].clamp(min=0))
        if logits_only:
            return logits
        logits = logits.flatten(0, 1).float()
        cross_entropy = F.cross_entropy(logits, rows[:, 1:].flatten(), ignore_index=PADDING, reduction="sum")
        penalty = self.z_loss * logits.logsumexp(-1).square().sum() if self.z_loss and self.training else 0.0
        return torch.stack([cross_entropy, cross_entropy + penalty])
