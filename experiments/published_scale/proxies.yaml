# Proxies of the four Llama shapes of the LayerNorm Scaling paper (arXiv 2502.05795), with the settings of its launch scripts.
# Each keeps the depth, head size, MLP ratio, learning rate and warmup steps. The batch and the length are far smaller.
base:
  model: {n_head: 1, seq_len: 64, init: normal, norm_eps: 1.0e-6}
  optim: {name: adam, betas: [0.9, 0.999], clip: null}
  train: {steps: 8000, batch_size: 4, precision: fp32, eval_every: 0, eval_tokens: 131072}
  monitor: {first_steps: 3, every: 200, sample_tokens: 0}
  checkpoint: {every: 0}
ladder:
  130M:
    model: {n_layer: 12, proxy_width: 768, d_model: 64, d_ff: 171}
    optim: {lr: 1.0e-3}
    schedule: {warmup_steps: 2000, min_lr: 1.0e-4}
  250M:
    model: {n_layer: 24, proxy_width: 768, d_model: 48, d_ff: 160}
    optim: {lr: 1.0e-3}
    schedule: {warmup_steps: 4000, min_lr: 1.0e-4}
  350M:
    model: {n_layer: 24, proxy_width: 1024, d_model: 64, d_ff: 171}
    optim: {lr: 5.0e-4}
    schedule: {warmup_steps: 6000, min_lr: 5.0e-5}
  1B:
    model: {n_layer: 24, proxy_width: 2048, d_model: 64, d_ff: 171}
    optim: {lr: 5.0e-4}
    schedule: {warmup_steps: 1000, min_lr: 5.0e-5}
grid:
  model.placement: [post, mix, pre, scaled]
seeds: [0]
