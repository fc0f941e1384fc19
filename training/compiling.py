"""When `torch.compile` pays, and how the model is compiled.

Block by block: all blocks share one graph, which Inductor's cache on the disk then serves to any depth, rate and seed.
"""

import logging
import os
import shutil
import sysconfig
from pathlib import Path

import torch

from normlab.common import torch_internals
from normlab.common.errors import InputError
from normlab.common.storage import Json
from normlab.configs.schema import RunConfig
from normlab.training.objective import Objective

log = logging.getLogger(__name__)

# What compiling saves in a block on a CPU, and what it costs from a cold cache: see docs/benchmarks.md.
SAVED_PER_BLOCK_S = 1e-3
SAVED_PER_ACTIVATION_S = 6e-8  # with RMSNorm or RoPE, which are chains of small operators
SAVED_PER_CLASSIC_ACTIVATION_S = 5e-9
COMPILING_S = 20
GRAPHED_ACTIVATIONS = 1 << 21  # up to this many in a block's input, a GPU waits for its kernels to be launched
GRAPHED_BLOCKS = 100  # each is recorded apart, and torch gives up at 128


def should_compile(config: RunConfig, device: torch.device, stage: int, bf16_weights: bool) -> bool:
    """`auto` depends on the config alone, not on the cache, so that a resumed run keeps its rounding."""
    if config.train.compile != "auto":
        wanted = bool(config.train.compile)
    elif stage == 3:  # a compiled block would keep autocast's copies of its gathered weights
        wanted = device.type == "cuda" and bf16_weights
    else:
        wanted = device.type == "cuda" or pays_on_a_cpu(config)
    if wanted and (missing := _missing_tool()):
        if config.train.compile is True:
            raise InputError(f"train.compile needs {missing}. Install it, or set train.compile=false.")
        log.warning(f"This run would be faster compiled, which needs {missing}.")
        return False
    return wanted


def pays_on_a_cpu(config: RunConfig) -> bool:
    is_classic = config.model.norm == "layernorm" and config.model.position == "learned"
    per_activation = SAVED_PER_CLASSIC_ACTIVATION_S if is_classic else SAVED_PER_ACTIVATION_S
    per_block = SAVED_PER_BLOCK_S + per_activation * _activations(config)
    return config.train.steps * config.model.n_layer * per_block > COMPILING_S


def _activations(config: RunConfig) -> int:
    return config.train.batch_size * config.model.seq_len * config.model.d_model


def _missing_tool() -> str | None:
    compiler = os.environ.get("CXX", "g++")
    if not shutil.which(compiler):
        return f"a C++ compiler ({compiler})"
    return None if Path(sysconfig.get_path("include"), "Python.h").is_file() else "Python's headers (python3-dev)"


def uses_cuda_graphs(config: RunConfig, device: torch.device, stage: int, micro_batch_size: int) -> bool:
    """A graph replays fixed shapes into fixed memory, which a second micro-batch would overwrite."""
    train = config.train
    is_small = _activations(config) <= GRAPHED_ACTIVATIONS and config.model.n_layer <= GRAPHED_BLOCKS
    is_one_pass = micro_batch_size == train.batch_size and not train.activation_checkpointing
    return device.type == "cuda" and stage == 0 and is_small and is_one_pass and not train.document_mask


def compile_model(objective: Objective, config: RunConfig, device: torch.device, cuda_graphs: bool) -> None:
    torch_internals.configure_compiler(recompiles=8 + 2 * config.model.n_layer)  # past that, blocks would run eagerly
    options: Json = {"triton.cudagraphs": cuda_graphs}
    if device.type == "cpu":
        # Python between the kernels would cost what fusing them saves. The rest spares a second import of torch.
        options = {"cpp_wrapper": True, "cpp.vec_isa_ok": True, "compile_threads": 1}
    for block in objective.model.blocks:
        # Only `forward`: hooks on the block, ZeRO's among them, stay outside the graph.
        block.forward = torch.compile(block.forward, options=options)
    if device.type == "cuda":
        objective.score = torch.compile(objective.score, dynamic=False)
