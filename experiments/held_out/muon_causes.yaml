# Why is the proxy of muon.yaml twice too high? If its shape is the cause, the proxy errs under AdamW too.
# If Muon's factor of √m is, then a proxy with AdamW's factor of m comes nearer.
# The wider proxies show how the error follows m.
base: muon.yaml
ladder:
  adamw-proxy: {model: {d_model: 32, n_head: 2, proxy_width: 192}, optim: {name: adamw}}
  faster-proxy: {model: {d_model: 32, n_head: 2, proxy_width: 192}, optim: {muon_lr_scale: 2.45}}
  proxy-64: {model: {d_model: 64, n_head: 4, proxy_width: 192}}
  proxy-96: {model: {d_model: 96, n_head: 6, proxy_width: 192}}
  adamw-real: {optim: {name: adamw}}
grid:
  model.placement: [pre]
  optim.lr: [2.5e-4, 5.0e-4, 1.0e-3, 2.0e-3, 4.0e-3, 8.0e-3, 1.6e-2]
exclude:  # AdamW needs lower learning rates than Muon
  - {rung: adamw-proxy, optim.lr: 1.6e-2}
  - {rung: adamw-real, optim.lr: [8.0e-3, 1.6e-2]}
  - {rung: faster-proxy, optim.lr: [2.5e-4, 5.0e-4]}
  - {rung: [proxy-64, proxy-96], optim.lr: [2.5e-4, 5.0e-4, 1.0e-3]}
seeds: [0]
