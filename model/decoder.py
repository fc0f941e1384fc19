"""A GPT whose norms sit where a row of the placement table says."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from normlab.configs.placements import Site
from normlab.configs.schema import ModelConfig
from normlab.model.attention import Attention, Rotation, rotation_at
from normlab.model.norms import norm_if


def relu2(x: Tensor) -> Tensor:
    return F.relu(x).square()


ACTIVATIONS: dict[str, Any] = {"swiglu": F.silu, "gelu": F.gelu, "relu": F.relu, "relu2": relu2}


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[config.mlp]
        self.gate = nn.Linear(config.d_model, config.mlp_width, config.bias) if config.mlp == "swiglu" else None
        self.up = nn.Linear(config.d_model, config.mlp_width, config.bias)
        self.down = nn.Linear(config.mlp_width, config.d_model, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.activation(self.up(x)) if self.gate is None else self.activation(self.gate(x)) * self.up(x)
        return self.down(hidden)


class Sublayer(nn.Module):
    """A residual branch with three slots, each of which holds a norm or nothing."""

    def __init__(self, branch: nn.Module, sites: tuple[Site, ...], config: ModelConfig) -> None:
        super().__init__()
        self.input_norm = norm_if("input" in sites, config)
        self.branch = branch
        self.output_norm = norm_if("output" in sites, config)
        self.dropout = nn.Dropout(config.dropout)
        self.sum_norm = norm_if("sum" in sites, config)

    def forward(self, x: Tensor, *context: Any) -> Tensor:  # (batch, time, d_model)
        # Under mixed precision the branch answers in 16 bits; the stream and its norms stay in fp32.
        update = self.branch(self.input_norm(x), *context).to(x.dtype)
        return self.sum_norm(x + self.dropout(self.output_norm(update)))


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.attention = Sublayer(Attention(config), config.layout.attention, config)
        self.mlp = Sublayer(MLP(config), config.layout.mlp, config)

    def forward(self, x: Tensor, rotation: Rotation | None = None) -> Tensor:
        return self.mlp(self.attention(x, rotation))


class Decoder(nn.Module):
    """Token ids (batch, time) to logits (batch, time, vocab). `model.init.initialise` sets its weights."""

    def __init__(self, config: ModelConfig, vocab_size: int, activation_checkpointing: bool = False) -> None:
        super().__init__()
        self.config, self.vocab_size, self.activation_checkpointing = config, vocab_size, activation_checkpointing
        self.embed = nn.Embedding(vocab_size, config.d_model)
        self.positions = nn.Embedding(config.seq_len, config.d_model) if config.position == "learned" else None
        self.embed_norm = norm_if(config.has_embed_norm, config)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.final_norm = norm_if(config.layout.final_norm, config)
        self.head = nn.Linear(config.d_model, vocab_size, bias=False)
        if config.tie_embeddings:
            self.head.weight = self.embed.weight

    def forward(self, tokens: Tensor) -> Tensor:
        if tokens.size(1) > self.config.seq_len:
            raise ValueError(f"{tokens.size(1)} tokens exceed the context. Pass the last {self.config.seq_len}.")
        positions = torch.arange(tokens.size(1), device=tokens.device)
        x, rotation = self.embed(tokens), None
        if self.positions is None:
            rotation = rotation_at(positions, self.config)
        else:
            x = x + self.positions(positions)
        x = self.dropout(self.embed_norm(x))
        recompute = self.activation_checkpointing and torch.is_grad_enabled()
        for block in self.blocks:
            x = checkpoint(block, x, rotation, use_reentrant=False) if recompute else block(x, rotation)
        return self.head(self.final_norm(x))
