# Six configurations without warmup. Post-LN fails early and at a cliff, so its learning rates are lower and closer.
base: model.yaml
grid:
  model.placement: [post, pre, sandwich, peri]
  model.qk_norm: [none, head]
  optim.lr: [2.5e-4, 5.0e-4, 1.0e-3, 2.0e-3, 8.0e-3, 3.2e-2]
exclude:
  - {model.placement: [post, sandwich], model.qk_norm: head}
  - {model.placement: post, optim.lr: [8.0e-3, 3.2e-2]}
  - {model.placement: [pre, sandwich, peri], optim.lr: [2.5e-4, 1.0e-3]}
seeds: [0]
