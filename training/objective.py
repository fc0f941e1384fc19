"""The loss, in the run's precision."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normlab.data.batches import PADDING
from normlab.model.attention import Documents, Scope
from normlab.model.decoder import Decoder


class Objective(nn.Module):
    def __init__(
        self, model: Decoder, dtype: torch.dtype = torch.float32, z_loss: float = 0.0, end_id: int | None = None
    ) -> None:
        """With an `end_id`, attention stays inside the documents that it separates."""
        super().__init__()
        self.model, self.dtype, self.z_loss, self.end_id = model, dtype, z_loss, end_id

    def _scope(self, tokens: Tensor, device: torch.device) -> Scope:
        """From tokens that are still on the host, where counting the documents needs no sync."""
        if self.end_id is None:
            return Scope()
        documents = Documents(*(each.to(device, non_blocking=True) for each in Documents.of(tokens, self.end_id)))
        if device.type == "cuda" and self.dtype != torch.float32 and not self.model.config.attention_drop_rate:
            torch._dynamo.maybe_mark_dynamic(documents.starts, 0)
            return Scope(documents=documents)
        return Scope(mask=documents.mask(), documents=documents)

    def forward(self, rows: Tensor, logits_only: bool = False) -> Tensor:
        """For rows of seq_len + 1 tokens on the host: the summed cross-entropy, and the sum that is minimised."""
        device = self.model.embed.weight.device
        scope = self._scope(rows if logits_only else rows[:, :-1], device)
        rows = rows.to(device, non_blocking=True)
        # Inside the module, because DeepSpeed turns off an autocast that it finds around the engine.
        # The cache of cast weights would hold the whole model under ZeRO 3.
        with torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False):
            logits = self.model(rows if logits_only else rows[:, :-1].clamp(min=0), scope)
        if logits_only:
            return logits
        logits = logits.flatten(0, 1).float()
        cross_entropy = F.cross_entropy(logits, rows[:, 1:].flatten(), ignore_index=PADDING, reduction="sum")
        penalty = self.z_loss * logits.logsumexp(-1).square().sum() if self.z_loss and self.training else 0.0
        return torch.stack([cross_entropy, cross_entropy + penalty])
