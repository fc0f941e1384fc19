"""Seams at which a test or a benchmark looks into the loop, or provokes a fault. They are empty otherwise."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from normlab.runs.records import MetricsRow
    from normlab.training.state import TrainState

BEFORE_STEP: "list[Callable[[TrainState, int], object]]" = []  # gets the step's number
BEFORE_BACKWARD: "list[Callable[[Tensor], Tensor]]" = []  # returns the loss to differentiate
AFTER_STEP: "list[Callable[[TrainState, MetricsRow], object]]" = []  # may add to the row
