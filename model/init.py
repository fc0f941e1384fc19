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
    if matrix in ("embed", "positions"):
        std = config.embed_std or (config.d_model**-0.5 if xavier else 0.02)
        return std * depth_scale if layout.scale_embeddings else std
    if matrix in BRANCH_OUTPUTS and config.zero_init_outputs:
        return 0.0
    if xavier:
        std = (2 / sum(shape)) ** 0.5
    else:
        std = 0.02 / (2 * config.n_layer) ** 0.5 if matrix in BRANCH_OUTPUTS else 0.02
    return std if matrix in ("query", "key", "head") else std * depth_scale


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little")


@torch.no_grad()
def initialise(model: Decoder, seed: int) -> Decoder:
    for name, parameter in model.named_parameters():
        parameter.copy_(initial_tensor(model.config, seed, name, parameter.shape))
    return model
