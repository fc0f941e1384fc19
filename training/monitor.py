"""Per-layer measures, taken by hooks that exist only on monitored steps and change no result."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from normlab.configs.storage import Json
from normlab.model.decoder import Decoder


class Monitor:
    def __init__(self, model: Decoder, device: torch.device) -> None:
        self.model = model
        self.sums = torch.zeros(2, len(model.blocks), dtype=torch.float64, device=device)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around forward passes only: activation checkpointing runs the blocks again in the backward pass."""
        with ExitStack() as hooks:
            for layer, block in enumerate(self.model.blocks):
                hooks.enter_context(block.register_forward_hook(partial(self._after_block, layer)))
            yield

    @torch.no_grad()
    def _after_block(self, layer: int, block: Any, inputs: Any, output: Tensor) -> None:
        self.sums[0, layer] += output.square().mean()
        self.sums[1, layer] += 1

    def read(self, group: Any, names: list[str], grad_squares: np.ndarray) -> Json:
        squares, passes = group.sum(self.sums).cpu().numpy()
        by_layer = np.zeros(len(squares))
        for name, value in zip(names, grad_squares, strict=True):
            if name.startswith("blocks."):
                by_layer[int(name.split(".")[1])] += value
        measures = {
            "layer_grad_norm": np.sqrt(by_layer).tolist(),
            "layer_residual_rms": np.sqrt(squares / passes).tolist(),
        }
        self.sums.zero_()
        return measures
