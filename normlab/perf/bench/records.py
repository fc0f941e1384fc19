"""A benchmark's result, as `normlab bench --json` gives it, and in words."""

from dataclasses import dataclass

from normlab.common.records import Record
from normlab.common.storage import Json
from normlab.studies.report.tables import Table, number


class _SparseRecord(Record):
    """Its optional fields are keys only where they have a value."""

    OPTIONAL: tuple[str, ...] = ()

    def _keys(self) -> list[str]:
        return [key for key in super()._keys() if key not in self.OPTIONAL or getattr(self, key) is not None]


@dataclass(frozen=True, eq=False)
class Timing(_SparseRecord):
    OPTIONAL = ("architecture",)

    architecture: str | None  # of a transformers model
    tokens_per_s: float
    step_s: float
    peak_memory_mb: float
    steps: int
    share_of_peak: float | None

    def cells(self) -> list[str]:
        return [
            self.architecture or "normlab",
            number(self.tokens_per_s, ",.0f"),
            number(self.step_s, ".4f"),
            number(self.peak_memory_mb, ",.0f"),
            number(self.share_of_peak, ".0%"),
            str(self.steps),
        ]


@dataclass(frozen=True, eq=False)
class Cost(_SparseRecord):
    """Of changing one setting."""

    OPTIONAL = ("error",)

    key: str
    value: object
    step_time_ratio: float | None = None
    peak_memory_mb: float | None = None
    error: str | None = None

    def cells(self) -> list[str]:
        return [f"{self.key}={self.value}", number(self.step_time_ratio, ".2f"), number(self.peak_memory_mb, ",.0f")]


@dataclass(frozen=True, eq=False)
class Benchmark(_SparseRecord):
    OPTIONAL = ("speedup", "speedup_range")

    params: int
    device: str
    precision: str
    zero_stage: int
    compiled: bool
    threads: int
    micro_batch_size: int
    transformers: Timing | None
    costs: list[Cost]
    speedup: float | None
    speedup_range: list[float] | None  # the lowest and the highest of single turns
    normlab: Timing
    peak_flops: float | None
    hardware: Json
    versions: Json

    def as_text(self) -> str:
        headline = (
            f"{self.params:,} parameters on {self.hardware['gpu'] or self.hardware['cpu']}: {self.precision}, "
            f"ZeRO {self.zero_stage}, {self.threads} thread(s){', compiled' if self.compiled else ''}"
        )
        header = ["", "tokens/s", "s a step", "peak MB", "of the matmul peak", "steps timed"]
        parts = [
            headline,
            Table(header, [side.cells() for side in (self.normlab, self.transformers) if side]).as_text(),
        ]
        if self.speedup_range:
            low, high = self.speedup_range
            parts.append(
                f"normlab runs at {self.speedup:.2f} times its speed; single turns gave {low:.2f} to {high:.2f}."
            )
        if self.costs:
            rows = [cost.cells() for cost in self.costs]
            parts.append(Table(["with", "step time, relative", "peak MB"], rows).as_text())
        return "\n\n".join(parts)
