"""From small models to a large one: the laws of a ladder, and the check of muP."""
