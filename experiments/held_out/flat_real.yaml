# The whole runs of flat.yaml.
base: flat.yaml
grid:
  model.placement: [post, pre, sandwich, peri]
  optim.lr: [1.25e-4, 2.5e-4, 5.0e-4, 1.0e-3, 2.0e-3, 4.0e-3, 8.0e-3, 1.6e-2, 3.2e-2, 6.4e-2, 0.128, 0.256, 0.512]
search: optim.lr
seeds: [0, 1]
