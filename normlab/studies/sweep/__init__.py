"""Running the cells of a study side by side."""
