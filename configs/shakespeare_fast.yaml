# The quickest way found to nanoGPT's loss of 1.88. Add data.source=<Tiny Shakespeare's input.txt>.
model:
  n_layer: 2
  n_head: 4
  d_model: 64
  d_ff: 256
  seq_len: 64
  mlp: relu2
  rope_theta: 1000
  qk_norm: head
  embed_norm: true
data:
  tokenizer: char
optim:
  name: muon
  lr: 7.0e-3
  muon_lr_scale: 3.5
  muon_momentum: 0.8
  betas: [0.8, 0.95]
  weight_decay: 0.03
schedule:
  name: wsd
  decay_fraction: 0.6
train:
  steps: 310
  batch_size: 16
