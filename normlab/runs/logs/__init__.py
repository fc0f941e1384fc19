"""Reads the loss curves of any trainer's log, and of normlab's own run and sweep folders."""

from normlab.runs.logs.finding import read_logs
from normlab.runs.logs.series import Log

__all__ = ["Log", "read_logs"]
