# A part of the sweep of width 256 in ../proxy_forecast that is only timed, in runs a minute.
base:
  extends: ../proxy_forecast/target.yaml
  data: {vocab_size: 512}
  checkpoint: {keep: 0}
grid:
  model.placement: [post, pre, sandwich, peri]
  optim.lr: [5.0e-4, 7.0e-4, 1.0e-3, 1.4e-3]
seeds: [0, 1]
