"""Building the model without drawing it, and filling the master weights with each tensor made on one rank only."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from normlab.common.storage import Json
from normlab.configs.schema import RunConfig
from normlab.model.decoder import Decoder
from normlab.training.group import Group
from normlab.training.hardware import Setup
from normlab.training.zero.shards import Shard

WeightSource = Callable[[str, tuple[int, ...]], Tensor]  # a whole tensor, by name and shape


def build_unfilled(config: RunConfig, vocab_size: int, setup: Setup, deepspeed_config: Json) -> Decoder:
    """On the device, and never whole on the host."""
    import deepspeed

    def build() -> Decoder:
        return Decoder(config.model, vocab_size, config.train.activation_checkpointing)

    dtype = torch.bfloat16 if setup.bf16_weights else torch.float32
    if setup.zero_stage == 3:
        with deepspeed.zero.Init(config_dict_or_path=deepspeed_config, dtype=dtype):  # shards each layer as it is made
            model = build()
        # One gather per block, not one per matrix.
        deepspeed.utils.set_z3_leaf_modules(model, list({type(block) for block in model.blocks}))
    elif config.model.plugin_digests:
        with torch.device(setup.device):  # a plug-in may compute other tensors than its parameters
            model = build()
    else:
        with torch.device("meta"):
            model = build().to(dtype)
        model.to_empty(device=setup.device)
        if config.model.tie_embeddings:
            model.head.weight = model.embed.weight
    if setup.bf16_weights:
        for table in filter(None, (model.embed, model.positions)):
            table.register_forward_hook(_in_fp32)
    return model


def _in_fp32(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """The residual stream starts here."""
    return output.float()


@torch.no_grad()
def fill_masters(shards: list[Shard], weights: WeightSource, group: Group) -> None:
    """The ranks draw or read one tensor each at a time, and then pass them round."""
    for master in {shard.master for shard in shards}:
        master.zero_()  # for the padding
    for first in range(0, len(shards), group.world_size):
        turn = shards[first : first + group.world_size]
        mine = weights(turn[group.rank].name, turn[group.rank].shape) if group.rank < len(turn) else None
        for owner, shard in enumerate(turn):
            if owner == group.rank and mine is not None:
                whole = mine.to(group.device, torch.float32).reshape(-1)
            else:
                whole = torch.empty(shard.parameter.size, device=group.device)
            if group.world_size > 1:
                dist.broadcast(whole, owner)
            shard.within(shard.master).copy_(whole[shard.start : shard.start + shard.size])


def hand_to_model(zero: Any, stage: int) -> None:
    """What the end of DeepSpeed's step does: the model's weights become those of the master copy."""
    if stage == 3:
        zero._partition_all_parameters()
        for sub_group in range(len(zero.fp16_groups)):
            zero._reassign_or_swap_out_partitioned_parameters(sub_group)
        zero.invalidate_secondary_tensor()  # ZeRO++'s second copy
    elif stage:
        zero.update_lp_params()
