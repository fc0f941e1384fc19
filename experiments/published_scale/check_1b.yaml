# The real model's runs that would test forecast_1b.json.
base: short_1b.yaml
grid:
  schedule.warmup_steps: [0, 500]
  optim.lr: [3.0e-5, 6.0e-5, 1.2e-4, 2.4e-4, 4.8e-4, 9.6e-4, 1.9e-3, 3.8e-3, 7.7e-3, 1.5e-2, 3.1e-2]
search: optim.lr
seeds: [0]
