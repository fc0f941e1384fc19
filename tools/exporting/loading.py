"""A trained model in memory."""

import torch
from torch import nn

from normlab.model.decoder import Decoder
from normlab.training.pretrained import Pretrained


def build_model(source: Pretrained) -> Decoder:
    """In fp32, on the CPU and in eval mode. Built empty, so that no weight is held twice or drawn at random."""
    with torch.device("meta"):
        model = Decoder(source.config, source.vocab_size)
    for name, empty in list(model.named_parameters()):
        module, _, kind = name.rpartition(".")
        setattr(model.get_submodule(module), kind, nn.Parameter(source.weight(name, tuple(empty.shape))))
    if source.config.tie_embeddings:
        model.head.weight = model.embed.weight
    return model.eval()
