# The blocks and the warmup of gpt_1b, in a run so short that proxies can keep its batch, context and length.
model: {n_layer: 24, n_head: 16, d_model: 2048, d_ff: 5504, seq_len: 64, tie_embeddings: true}
data: {vocab_size: 512}
optim: {lr: 2.0e-4}
schedule: {warmup_steps: 500}
train: {steps: 2000, batch_size: 16, eval_every: 0, eval_tokens: 131072}
monitor: {first_steps: 3, every: 100, sample_tokens: 0}
checkpoint: {every: 0}
