# A small Peri-LN with warmup, which a CPU can train with and without train.precision=fp8.
model: {placement: peri, n_layer: 4, d_model: 128, n_head: 4, seq_len: 128}
data: {vocab_size: 512}
optim: {lr: 3.0e-3}
schedule: {warmup_steps: 60}
train: {steps: 600, batch_size: 16, eval_every: 0, eval_tokens: 131072}
