# Proxies of width 64, for each run of width_512.yaml and warmup_512.yaml.
base:
  extends: model.yaml
  model: {d_model: 64, n_head: 1, d_ff: 168, proxy_width: 512}
grid:
  schedule.warmup_steps: [0, 80]
  model.placement: [post, pre, sandwich, peri]
  model.qk_norm: [none, head]
  optim.lr: [2.5e-4, 5.0e-4, 1.0e-3, 2.0e-3, 4.0e-3, 8.0e-3, 3.2e-2]
exclude:
  - {model.placement: [post, sandwich], model.qk_norm: head}
  - {model.placement: post, optim.lr: [8.0e-3, 3.2e-2]}
  - {model.placement: post, schedule.warmup_steps: 0, optim.lr: 4.0e-3}
  - {model.placement: post, schedule.warmup_steps: 80, optim.lr: 2.5e-4}
  - {model.placement: [pre, sandwich, peri], optim.lr: [2.5e-4, 1.0e-3, 4.0e-3]}
seeds: [0]
