# Two more seeds on each side of each placement's failure.
# The learning rates are a guess. Move them to where width_512.yaml's runs fail, before these run.
base: model.yaml
grid:
  model.placement: [post, pre, sandwich, peri]
  optim.lr: [5.0e-4, 1.0e-3, 2.0e-3, 8.0e-3, 3.2e-2]
exclude:
  - {model.placement: post, optim.lr: [2.0e-3, 8.0e-3, 3.2e-2]}
  - {model.placement: pre, optim.lr: [5.0e-4, 1.0e-3, 3.2e-2]}
  - {model.placement: [sandwich, peri], optim.lr: [5.0e-4, 1.0e-3, 2.0e-3]}
seeds: [1, 2]
