"""`normlab doctor`: checks of the install, and the acceptance test of a planned run on its own ranks."""
