"""The device at hand, and the number types that it has."""

import os

import torch

from normlab.common.errors import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def pick_device(local_rank: int) -> torch.device:
    if not torch.cuda.is_available() or os.environ.get("DS_ACCELERATOR") == "cpu":
        return torch.device("cpu")
    if local_rank >= torch.cuda.device_count():
        raise InputError(f"Local rank {local_rank} has no GPU: {torch.cuda.device_count()} are visible. Start fewer.")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def is_native(precision: str, device: torch.device) -> bool:
    """Asks the hardware. DeepSpeed claims bf16 on every CPU, where it can be 40 times slower than fp32."""
    if precision == "fp32":
        return True
    if device.type == "cuda":
        return precision == "fp16" or torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in (precision, f"avx512_{precision}", f"amx_{precision}"))
