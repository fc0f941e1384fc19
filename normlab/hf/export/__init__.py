"""Models in and out of folders that other software reads."""
