# The shapes of proxies.yaml, without the scaling, and one more: a forecast from unscaled models needs three sizes.
base: target.yaml
ladder:
  narrow-16: {model: {d_model: 16, n_head: 1, d_ff: 43}}
  narrow-32: {model: {d_model: 32, n_head: 2, d_ff: 86}}
  narrow-48: {model: {d_model: 48, n_head: 3, d_ff: 129}}
grid:
  model.placement: [post, pre, sandwich, peri]
  optim.lr: [2.5e-4, 3.5e-4, 5.0e-4, 7.0e-4, 1.0e-3, 1.4e-3, 2.0e-3, 2.8e-3, 4.0e-3, 5.6e-3, 8.0e-3,
             1.1e-2, 1.6e-2, 2.3e-2, 3.2e-2, 4.5e-2, 6.4e-2, 9.0e-2, 0.128, 0.18, 0.256, 0.36, 0.512]
search: optim.lr
seeds: [0, 1]
