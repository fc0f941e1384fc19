# The real model that the studies in this folder vary: 24 blocks of width 512, 75M parameters in them, and 13M tokens.
model: {n_layer: 24, d_model: 512, n_head: 8, d_ff: 1344, seq_len: 512}
data: {vocab_size: 8192}
schedule: {name: wsd, warmup_steps: 0, decay_fraction: 0.2}
train: {steps: 400, batch_size: 64, precision: bf16, eval_every: 0, eval_tokens: 262144}
monitor: {first_steps: 5, every: 25, sample_tokens: 0}
checkpoint: {every: 0, keep: 0}
