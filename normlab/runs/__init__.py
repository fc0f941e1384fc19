"""Records of runs: normlab's own, and other trainers' logs. Imports no torch or DeepSpeed."""
