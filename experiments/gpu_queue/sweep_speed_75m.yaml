# A sweep of 75M models that is only timed, from the command to its report.
base: ../real_models/model.yaml
grid:
  model.placement: [pre, peri]
  optim.lr: [2.5e-4, 5.0e-4, 1.0e-3, 2.0e-3]
seeds: [9]
