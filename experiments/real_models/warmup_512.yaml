# The control for width_512.yaml: the same with warmup, and with Post-LN's learning rates doubled.
base:
  extends: model.yaml
  schedule: {warmup_steps: 80}
grid:
  model.placement: [post, pre, sandwich, peri]
  model.qk_norm: [none, head]
  optim.lr: [5.0e-4, 1.0e-3, 2.0e-3, 4.0e-3, 8.0e-3, 3.2e-2]
exclude:
  - {model.placement: [post, sandwich], model.qk_norm: head}
  - {model.placement: post, optim.lr: [8.0e-3, 3.2e-2]}
  - {model.placement: [pre, sandwich, peri], optim.lr: [1.0e-3, 4.0e-3]}
seeds: [0]
