"""The flash-attn package in place of SDPA."""

import importlib.util
import logging

import torch
from torch import Tensor

from normlab.common.devices import is_native
from normlab.common.errors import InputError
from normlab.configs.schema import RunConfig
from normlab.model.attention import Attention, CausalMix, Scope
from normlab.model.decoder import Decoder
from normlab.training.hardware import Setup

log = logging.getLogger(__name__)

HOPPER = (9, 0)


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
    if wants_flash_attn(config, setup):
        for module in model.modules():
            if isinstance(module, Attention):
                module.mix = FlashMix(config.model.attention_drop_rate)


def wants_flash_attn(config: RunConfig, setup: Setup) -> bool:
    if config.train.flash_attn is False:
        return False
    need = _unmet_need(config, setup)
    if config.train.flash_attn is True:
        need = need or _import_problem()
        if need:
            raise InputError(f"train.flash_attn needs {need}. Or set it to auto, which falls back to SDPA.")
        return True
    if need or _has_cudnn_attention(config, setup):
        return False
    if need := _import_problem():
        log.warning(f"Attention runs on SDPA, since flash-attn needs {need}.")
    return not need


def _has_cudnn_attention(config: RunConfig, setup: Setup) -> bool:
    """From Hopper on SDPA can take cuDNN's kernel, which is usually the faster. It cannot stop at documents."""
    return torch.cuda.get_device_capability(setup.device) >= HOPPER and not config.train.document_mask


def _unmet_need(config: RunConfig, setup: Setup) -> str | None:
    if setup.device.type != "cuda" or not is_native("bf16", setup.device):
        return "an Ampere GPU or a newer one"
    if setup.precision == "fp32":
        return "train.precision=bf16 or fp16"
    if config.model.head_dim > 256:
        return "heads of at most 256 channels"
    if importlib.util.find_spec("flash_attn") is None:
        return "pip install flash-attn"
    return None


def _import_problem() -> str | None:
    """A wheel that was built for another torch is found, but does not import."""
    try:
        from flash_attn import flash_attn_func, flash_attn_varlen_func  # noqa: F401
    except Exception as error:  # its compiled library can fail in any way
        return f"a build for this torch and CUDA: the installed one does not import ({error!s:.200})"
    return None
