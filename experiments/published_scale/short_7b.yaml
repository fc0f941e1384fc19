# The blocks and the warmup of gpt_7b, in a run so short that proxies can keep its batch, context and length.
model: {n_layer: 32, n_head: 32, d_model: 4096, d_ff: 11008, seq_len: 64, tie_embeddings: false}
data: {vocab_size: 512}
optim: {lr: 1.2e-4}
schedule: {warmup_steps: 660}
train: {steps: 2000, batch_size: 16, eval_every: 0, eval_tokens: 131072}
monitor: {first_steps: 3, every: 100, sample_tokens: 0}
checkpoint: {every: 0}
