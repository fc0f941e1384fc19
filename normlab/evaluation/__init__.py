"""Scoring a trained model on a text."""
