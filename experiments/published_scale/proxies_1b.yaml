# Proxies of short_1b.yaml, with and without warmup. Their heads are of 32, where its are of 128.
base: short_1b.yaml
ladder:
  proxy-32: {model: {d_model: 32, n_head: 1, d_ff: 86, proxy_width: 2048}, train: {precision: fp32}}
  proxy-64: {model: {d_model: 64, n_head: 2, d_ff: 172, proxy_width: 2048}, train: {precision: fp32}}
grid:
  schedule.warmup_steps: [0, 500]
  optim.lr: [1.5e-5, 3.0e-5, 6.0e-5, 1.2e-4, 2.4e-4, 4.8e-4, 9.6e-4, 1.9e-3, 3.8e-3, 7.7e-3]
search: optim.lr
seeds: [0]
