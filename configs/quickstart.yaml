# What `make run` runs: the four placements without warmup, under both inits, in a few minutes on two cores.
base:
  extends: pre_rmsnorm.yaml
  model: {d_model: 32, n_head: 2, seq_len: 32}
  data: {vocab_size: 512}
  optim: {lr: 1.0e-2}
  train: {steps: 128, eval_every: 0, eval_tokens: 16384}
  checkpoint: {every: 0}
grid:
  model.placement: [pre, post, sandwich, peri]
  model.init: [xavier, gpt2]
seeds: [0, 1, 2]
