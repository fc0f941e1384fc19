"""Causal self-attention on SDPA, with grouped queries and rotary positions."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normlab.configs.schema import ModelConfig
from normlab.model.norms import apply_norm, norm_if

Rotation = tuple[Tensor, Tensor]  # cosines and signed sines, each (time, 1, head_dim)


def rotation_at(positions: Tensor, config: ModelConfig) -> Rotation:
    """RoPE's angles, always in fp32: in bf16, positions above 256 would round to their neighbours."""
    exponents = torch.arange(0, config.head_dim, 2, device=positions.device, dtype=torch.float32) / config.head_dim
    angles = positions.float()[..., None, None] * (1.0 / config.rope_theta**exponents)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turn each pair of channels (i, i + head_dim / 2) by its angle, as Llama lays them out."""
    cos, sin = rotation
    return torch.addcmul(x * cos, x.roll(x.size(-1) // 2, -1), sin).to(x.dtype)


class CausalMix(nn.Module):
    """softmax(q·k / √head_dim) v over the past. A module of its own, so that a hook can see q and k."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:  # each (batch, heads, time, head_dim)
        dropout = self.dropout if self.training else 0.0
        grouped = q.size(1) != k.size(1)
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=grouped)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, head_gain: bool = False) -> None:
        super().__init__()
        self.head_dim, self.norm_per_head = config.head_dim, config.qk_norm == "head"
        kv_width = config.kv_heads * config.head_dim
        self.query = nn.Linear(config.d_model, config.d_model, config.bias)
        self.key = nn.Linear(config.d_model, kv_width, config.bias)
        self.value = nn.Linear(config.d_model, kv_width, config.bias)
        self.query_norm, self.key_norm = (
            norm_if(config.qk_norm != "none", config, config.head_dim if self.norm_per_head else width)
            for width in (config.d_model, kv_width)
        )
        self.mix = CausalMix(config.attention_drop_rate)
        self.head_gain = nn.Parameter(torch.ones(config.n_head)) if head_gain else None
        self.out = nn.Linear(config.d_model, config.d_model, config.bias)

    def forward(self, x: Tensor, rotation: Rotation | None = None) -> Tensor:  # (batch, time, d_model)
        heads = (*x.shape[:2], -1, self.head_dim)
        q, k, v = self.query(x), self.key(x), self.value(x).view(heads)
        if self.norm_per_head:
            q, k = q.view(heads), k.view(heads)
        q, k = apply_norm(self.query_norm, q).view(heads), apply_norm(self.key_norm, k).view(heads)
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        mixed = self.mix(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)
        if self.head_gain is not None:
            mixed = mixed * self.head_gain[:, None]
        return self.out(mixed.flatten(2))
