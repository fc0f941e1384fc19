# The quickest way found to nanoGPT's loss of 1.88. Add data.source=<Tiny Shakespeare's input.txt>.
model:
  n_layer: 2
  n_head: 4
  d_model: 96
  d_ff: 192
  seq_len: 64
  mlp: relu2
  qk_norm: head
  embed_norm: true
  zero_init_outputs: true
data:
  tokenizer: char
optim:
  name: muon
  lr: 1.0e-2
  muon_lr_scale: 1.0
  muon_momentum: 0.85
  betas: [0.8, 0.95]
  weight_decay: 0.0
schedule:
  name: wsd
  decay_fraction: 0.6
train:
  steps: 250
  batch_size: 16
