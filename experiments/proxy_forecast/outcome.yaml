# The real model's own runs, by which the forecasts are scored.
base: target.yaml
grid:
  model.placement: [post, pre, sandwich, peri]
  optim.lr: [5.0e-4, 1.0e-3, 2.0e-3, 4.0e-3, 8.0e-3, 1.6e-2, 3.2e-2]
exclude:
  - {model.placement: post, optim.lr: [8.0e-3, 1.6e-2, 3.2e-2]}
seeds: [0]
