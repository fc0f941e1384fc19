# 300M parameters without warmup: five configurations at three learning rates.
base:
  extends: model.yaml
  model: {d_model: 1024, n_head: 16, d_ff: 2688}
grid:
  model.placement: [post, pre, sandwich, peri]
  model.qk_norm: [none, head]
  optim.lr: [2.5e-4, 5.0e-4, 1.0e-3, 2.0e-3, 8.0e-3, 3.2e-2]
exclude:
  - {model.placement: [post, pre, sandwich], model.qk_norm: head}
  - {model.placement: post, optim.lr: [2.0e-3, 8.0e-3, 3.2e-2]}
  - {model.placement: pre, optim.lr: [2.5e-4, 1.0e-3, 3.2e-2]}
  - {model.placement: [sandwich, peri], optim.lr: [2.5e-4, 5.0e-4, 1.0e-3]}
seeds: [0]
