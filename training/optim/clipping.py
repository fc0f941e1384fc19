"""Clipping by the global gradient norm."""


def clip_factor(grad_norm: float, clip: float | None) -> float:
    """What the gradient is multiplied by, as in torch's `clip_grad_norm_`."""
    if not clip:
        return 1.0
    return min(clip / (grad_norm + 1e-6), 1.0)
