"""Timing training steps side by side."""
