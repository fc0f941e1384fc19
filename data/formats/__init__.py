"""Readers of the files that people bring: text in documents, and tokens."""
