# 1.2B parameters without warmup, at a learning rate on each side of a failure.
# The learning rates are a guess. Move them to what width_512.yaml foretells, before these run.
base:
  extends: model.yaml
  model: {d_model: 2048, n_head: 32, d_ff: 5376}
grid:
  model.placement: [post, pre, peri]
  model.qk_norm: [none, head]
  optim.lr: [1.25e-4, 5.0e-4, 2.0e-3, 8.0e-3, 3.2e-2]
exclude:
  - {model.placement: [post, pre], model.qk_norm: head}
  - {model.placement: peri, model.qk_norm: none}
  - {model.placement: post, optim.lr: [2.0e-3, 8.0e-3, 3.2e-2]}
  - {model.placement: pre, optim.lr: [1.25e-4, 5.0e-4, 3.2e-2]}
  - {model.placement: peri, optim.lr: [1.25e-4, 5.0e-4, 2.0e-3]}
seeds: [0]
