# What the real models share: 3.07M tokens, in 3,000 steps.
model: {seq_len: 64}
train: {steps: 3000, batch_size: 16, precision: fp32, eval_every: 0, eval_tokens: 131072}
monitor: {first_steps: 3, every: 50, sample_tokens: 0}
checkpoint: {every: 0}
