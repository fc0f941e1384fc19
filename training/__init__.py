"""The training loop on DeepSpeed, and the run folder that it writes."""
