"""Every initial weight, as a function of the seed and the tensor's name.

No tensor's draw depends on another's. Models that differ in one setting thus share their draws wherever shapes agree,
and a rank can make its own shard of each tensor without ever holding the model.
"""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from normlab.configs.schema import ModelConfig
from normlab.model.decoder import Decoder

BRANCH_OUTPUTS = ("out", "down")


def initial_tensor(config: ModelConfig, seed: int, name: str, shape: Sequence[int]) -> Tensor:
    if name.endswith((".bias", ".residual_gain")):
        return torch.zeros(*shape)
    if len(shape) == 1:  # a gain
        return torch.ones(*shape)
    draws = torch.randn(*shape, generator=torch.Generator().manual_seed(derive_seed(seed, name)))
    return draws.mul_(_std(config, name, shape))


def _std(config: ModelConfig, name: str, shape: Sequence[int]) -> float:
    path, xavier = name.split("."), config.init_scheme == "xavier"
    matrix, layout = path[-2], config.block_layouts[int(path[1])] if path[0] == "blocks" else config.layout
    depth_scale = layout.init_scale.at(config.n_layer)
    base_width = config.d_model / config.width_ratio  # under muP, only the hidden matrices follow the width
    if matrix in ("embed", "positions"):
        std = config.embed_std or (base_width**-0.5 if xavier else 0.02)
        return std * depth_scale if layout.scale_embeddings else std
    if matrix in BRANCH_OUTPUTS and config.zero_init_outputs:
        return 0.0
    if matrix == "head":
        return (2 / (shape[0] + base_width)) ** 0.5 if xavier else 0.02
    std = (2 / sum(shape)) ** 0.5 if xavier else 0.02 / config.width_ratio**0.5
    if not xavier and matrix in BRANCH_OUTPUTS and not (config.mup and config.mup_base_depth):
        std /= (2 * config.n_layer) ** 0.5
    return std if matrix in ("query", "key") else std * depth_scale


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little")


@torch.no_grad()
def initialise(model: Decoder, seed: int) -> Decoder:
    for name, parameter in model.named_parameters():
        parameter.copy_(initial_tensor(model.config, seed, name, parameter.shape))
    return model
