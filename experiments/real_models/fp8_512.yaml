# Does fp8 change the order of the placements? Each run has a twin in width_512.yaml.
base:
  extends: model.yaml
  train: {precision: fp8}
grid:
  model.placement: [post, pre, sandwich, peri]
  optim.lr: [2.5e-4, 5.0e-4, 1.0e-3, 2.0e-3, 8.0e-3, 3.2e-2]
exclude:
  - {model.placement: post, optim.lr: [2.0e-3, 8.0e-3, 3.2e-2]}
  - {model.placement: [pre, sandwich, peri], optim.lr: [2.5e-4, 5.0e-4, 1.0e-3]}
seeds: [0]
