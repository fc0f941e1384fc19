"""The optimizer that a config asks for."""

import torch

from normlab.common.devices import is_native
from normlab.common.errors import InputError
from normlab.training.optim.muon import Muon
from normlab.training.optim.optimizers import ShardOptimizer, takes_muon
from normlab.training.optim.plugin_optimizer import PluginOptimizer
from normlab.training.optim.trial import traits_of
from normlab.training.zero.engine import ZeroEngine


def optimizer_for(engine: ZeroEngine) -> ShardOptimizer:
    config = engine.config
    setup = engine.setup
    ranks = engine.group.world_size if setup.zero_stage else 1
    if config.optim.plugin_sha256:
        traits = traits_of(config.optim, setup.device)
        if ranks > 1 and not traits.is_element_wise:
            raise InputError(f"The optimizer {config.optim.name} needs whole tensors. Set train.zero_stage=0.")
        return PluginOptimizer(config, engine.shards, traits, ranks)
    if config.optim.name != "muon":
        return ShardOptimizer(config, engine.shards)
    matrices = [shard for shard in engine.shards if takes_muon(config.optim, shard.parameter)]
    dtype = torch.bfloat16 if setup.precision != "fp32" and is_native("bf16", setup.device) else torch.float32
    muon = Muon(config.optim, matrices, ranks, setup.device, dtype, config.model.width_ratio)
    return ShardOptimizer(config, engine.shards, muon)
