# The study of proxies.yaml on the real model: 8 blocks of width 1,024, 102M parameters. on_gpus.csv has a part of it.
base:
  model: {n_layer: 8, d_model: 1024, n_head: 32, seq_len: 64}
  data: {vocab_size: 512}
  train: {steps: 2000, batch_size: 16, eval_every: 0, eval_tokens: 131072}
  monitor: {first_steps: 3, every: 50, sample_tokens: 0}
  checkpoint: {every: 0}
grid:
  model.placement: [post, pre, sandwich, peri]
  model.qk_norm: [none, head]
  optim.lr: [1.0e-4, 2.0e-4, 3.0e-4, 5.0e-4, 1.0e-3, 3.0e-3, 1.0e-2, 3.0e-2, 0.1]
exclude:  # Post-LN fails early and at a cliff, so its learning rates are lower and closer
  - {model.placement: post, optim.lr: [3.0e-3, 1.0e-2, 3.0e-2, 0.1]}
  - {model.placement: [pre, sandwich, peri], optim.lr: [2.0e-4, 5.0e-4]}
seeds: [0, 1]
