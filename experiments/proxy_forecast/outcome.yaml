# The real model's own runs, by which the forecasts are scored. outcome.csv has the part of this grid that they need:
# twofold steps on seed 0, and steps of √2 on both seeds around each best learning rate and each limit.
base: target.yaml
grid:
  model.placement: [post, pre, sandwich, peri]
  optim.lr: [5.0e-4, 7.0e-4, 1.0e-3, 1.4e-3, 2.0e-3, 2.8e-3, 4.0e-3, 5.6e-3, 8.0e-3, 1.6e-2, 3.2e-2, 4.5e-2, 6.4e-2,
             9.0e-2, 0.128]
seeds: [0, 1]
