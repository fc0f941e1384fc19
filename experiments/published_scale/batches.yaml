# The 130M proxies of proxies.yaml collapse during the warmup, where the published models train. Is that the proxy's doing, or its batch's?
# All rise to their learning rate as fast as the published run does. The real model is costly, and stops two thirds of the way up.
base:
  model: {placement: post, n_layer: 12, n_head: 1, d_model: 64, d_ff: 171, proxy_width: 768, seq_len: 64, init: normal, norm_eps: 1.0e-6}
  optim: {name: adam, lr: 1.0e-3, betas: [0.9, 0.999], clip: null}
  schedule: {name: constant, warmup_steps: 2000}
  train: {steps: 2500, batch_size: 4, precision: fp32, eval_every: 0, eval_tokens: 131072}
  monitor: {first_steps: 3, every: 200, sample_tokens: 0}
  checkpoint: {every: 0}
ladder:
  real-4:
    model: {n_head: 12, d_model: 768, d_ff: 2048, proxy_width: null}
    optim: {lr: 6.5e-4}
    schedule: {warmup_steps: 1300}
    train: {steps: 1300, eval_tokens: 16384}
  proxy-4: {train: {batch_size: 4}}
  proxy-16: {train: {batch_size: 16}}
  proxy-64: {train: {batch_size: 64}}
seeds: [0]
