"""A plan, as `normlab plan --json` gives it, and in words."""

from dataclasses import dataclass

from normlab.common.records import Record


@dataclass(frozen=True, eq=False)
class Fit(Record):
    """Settings of the `train` section with which a run fits, and what a rank then needs."""

    zero_stage: int
    micro_batch_size: int
    activation_checkpointing: bool
    memory_gb: float


@dataclass(frozen=True, eq=False)
class Plan(Record):
    params: int
    vocab_size: int
    tokens: int
    flops: float
    checkpoint_gb: float
    hardware: str
    gpus: int
    memory_gb: float  # that a rank has
    precision: str
    mfu: float | None
    gpu_hours: float | None
    micro_batch_size: int
    memory_gb_by_stage: dict[str, float]  # that a rank needs
    fit: Fit | None

    def as_text(self) -> str:
        by_stage = ", ".join(f"{size:.3g} GB under ZeRO {stage}" for stage, size in self.memory_gb_by_stage.items())
        lines = {
            "Parameters": f"{self.params:,}",
            "Tokens": f"{self.tokens:,}, or {self.tokens / self.params:.3g} a parameter",
            "FLOPs": f"{self.flops:.3g}",
            "A checkpoint": f"{self.checkpoint_gb:.3g} GB",
            "Hardware": f"{self.gpus} × {self.hardware} with {self.memory_gb:.0f} GB each, in {self.precision}",
            "Memory a rank": f"{by_stage}, at micro-batch {self.micro_batch_size}",
        }
        if hours := self.gpu_hours:
            lines["GPU-hours"] = f"{hours:,.2f}, or {hours / self.gpus:,.2f} hours, if MFU is {self.mfu:.0%}"
        if fit := self.fit:
            lines["It fits"] = (
                f"in {fit.memory_gb:.3g} GB with train.zero_stage={fit.zero_stage} "
                f"train.micro_batch_size={fit.micro_batch_size} "
                f"train.activation_checkpointing={str(fit.activation_checkpointing).lower()}"
            )
        else:
            lines["It does not fit"] = (
                "Use more GPUs, a shorter context, or deepspeed.zero_optimization.offload_optimizer"
            )
        return "\n".join(f"{name:<17}{text}" for name, text in lines.items())
