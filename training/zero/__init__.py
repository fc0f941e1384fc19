"""Every use of DeepSpeed: it shards the weights and exchanges the gradients, and decides nothing."""
