"""One script per command."""
