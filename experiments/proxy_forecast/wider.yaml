# Wider proxies of target.yaml, trained after its outcome was known. wider.csv has a part of this grid.
base: target.yaml
ladder:
  proxy-64: {model: {d_model: 64, n_head: 4, proxy_width: 256}}
  proxy-128: {model: {d_model: 128, n_head: 8, proxy_width: 256}}
grid:
  model.placement: [post, pre, sandwich, peri]
  optim.lr: [1.0e-3, 2.0e-3, 2.8e-3, 4.0e-3, 5.6e-3, 8.0e-3, 1.6e-2, 3.2e-2, 6.4e-2]
seeds: [0]
