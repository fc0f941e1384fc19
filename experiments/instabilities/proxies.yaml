# Which instability does each placement cure, and which does QK-norm? Proxies of 8 blocks of width 1,024, without warmup.
base:
  model: {n_layer: 8, d_model: 64, n_head: 2, proxy_width: 1024, seq_len: 64}
  train: {steps: 2000, batch_size: 16, precision: fp32, eval_every: 0, eval_tokens: 131072}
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
