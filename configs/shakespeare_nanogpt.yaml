# nanoGPT's CPU recipe. Add data.source=<Tiny Shakespeare's input.txt>.
model:
  placement: pre
  norm: layernorm
  init: gpt2
  n_layer: 4
  n_head: 4
  d_model: 128
  seq_len: 64
  mlp: gelu
  position: learned
  tie_embeddings: true
data:
  tokenizer: char
optim:
  lr: 1.0e-3
  betas: [0.9, 0.99]
schedule:
  warmup_steps: 100
  min_lr: 1.0e-4
train:
  steps: 2000
  batch_size: 12
