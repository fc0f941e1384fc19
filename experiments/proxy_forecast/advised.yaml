# What `advise` recommended for target.yaml, with a budget of 30 minutes on two cores.
base: target.yaml
grid:
  model.placement: [peri]
  optim.lr: [1.9e-3]
  schedule.warmup_steps: [100]
seeds: [0, 1]
