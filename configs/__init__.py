"""The typed run and study configs, and how they are read."""
