"""A trained model in memory."""

import torch
from torch import nn

from normlab.hf.pretrained import Pretrained
from normlab.model.decoder import Decoder
from normlab.runs.fingerprint import stored_fingerprint


def build_model(source: Pretrained) -> Decoder:
    """In fp32, on the CPU and in eval mode. Built empty, so that no weight is held twice or drawn at random.

    It must use every stored tensor, and compute what a checkpoint records of the live model.
    """
    with torch.device("meta"):
        model = Decoder(source.config, source.vocab_size)
    source.refuse_unused(name for name, _ in model.named_parameters())
    for name, empty in list(model.named_parameters()):
        module, _, kind = name.rpartition(".")
        setattr(model.get_submodule(module), kind, nn.Parameter(source.weight(name, tuple(empty.shape))))
    if source.config.tie_embeddings:
        model.head.weight = model.embed.weight
    model.eval()
    if fingerprint := stored_fingerprint(source.checkpoint_index or {}):
        fingerprint.check(model, source.name)
    return model
