"""The flash-attn package in place of SDPA."""

import importlib.util

from torch import Tensor

from normlab.common.devices import is_native
from normlab.common.errors import InputError
from normlab.configs.schema import RunConfig
from normlab.model.attention import Attention, CausalMix, Scope
from normlab.model.decoder import Decoder
from normlab.training.hardware import Setup


class FlashMix(CausalMix):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, scope: Scope) -> Tensor:
        if scope.mask is not None:
            return super().forward(q, k, v, scope)
        from flash_attn import flash_attn_func, flash_attn_varlen_func

        batch, _, time, _ = q.shape
        dropout = self.dropout if self.training else 0.0
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))  # it wants (batch, time, heads, head_dim)
        if scope.documents is None:
            return flash_attn_func(q, k, v, dropout, causal=True).transpose(1, 2)
        q, k, v = (each.flatten(0, 1) for each in (q, k, v))
        starts = scope.documents.starts
        mixed = flash_attn_varlen_func(q, k, v, starts, starts, time, time, dropout, causal=True)
        return mixed.unflatten(0, (batch, time)).transpose(1, 2)


def use_flash_attn_if_wanted(model: Decoder, config: RunConfig, setup: Setup) -> None:
    needs = {
        "an Ampere GPU or a newer one": setup.device.type == "cuda" and is_native("bf16", setup.device),
        "train.precision=bf16 or fp16": setup.precision != "fp32",
        "heads of at most 256 channels": config.model.head_dim <= 256,
        "pip install flash-attn": importlib.util.find_spec("flash_attn") is not None,
    }
    missing = next((need for need, is_met in needs.items() if not is_met), None)
    if missing and config.train.flash_attn is True:
        raise InputError(f"train.flash_attn needs {missing}. Or set it to auto, which falls back to SDPA.")
    if config.train.flash_attn and not missing:
        for module in model.modules():
            if isinstance(module, Attention):
                module.mix = FlashMix(config.model.attention_drop_rate)
