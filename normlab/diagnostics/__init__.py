"""Judging a run from its losses. Imports no torch or DeepSpeed."""
