# A sweep of a model with 3.2M parameters in its blocks, which is only timed, in runs a minute.
base:
  model: {n_layer: 4, d_model: 256, n_head: 16, seq_len: 128}
  data: {vocab_size: 512}
  train: {steps: 3000, batch_size: 16, precision: fp32, eval_every: 0, eval_tokens: 131072}
  monitor: {first_steps: 3, every: 100, sample_tokens: 0}
  checkpoint: {every: 0, keep: 0}
grid:
  model.placement: [post, pre, sandwich, peri]
  optim.lr: [5.0e-4, 7.0e-4, 1.0e-3, 1.4e-3]
seeds: [0, 1]
