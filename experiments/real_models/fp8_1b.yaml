# What fp8's speed costs in loss: the blocks of gpt_1b in both precisions, with warmup.
base:
  extends: model.yaml
  model: {d_model: 2048, n_head: 16, d_ff: 5504, seq_len: 2048}
  optim: {lr: 3.0e-4}
  schedule: {warmup_steps: 80}
  train: {batch_size: 16}
grid:
  model.placement: [pre]
  train.precision: [bf16, fp8]
seeds: [0]
