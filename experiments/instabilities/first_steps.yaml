# The first steps of the real model of on_gpus.yaml, which a CPU can train, for the figures of its blocks.
base:
  model: {n_layer: 8, d_model: 1024, n_head: 32, seq_len: 64}
  optim: {lr: 1.0e-3}
  train: {steps: 2000, stop_at_step: 300, batch_size: 16, precision: bf16, eval_every: 0, eval_tokens: 16384}
  monitor: {first_steps: 3, every: 50, sample_tokens: 0}
  checkpoint: {every: 0}
grid:
  model.placement: [post, pre, sandwich, peri]
seeds: [0]
