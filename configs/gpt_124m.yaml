# 124M parameters on 2.6B tokens of FineWeb-Edu, in batches of 524,288. The larger sizes extend this file.
# It has no warmup, since normlab asks which placements can do without. For a run that must succeed, set
# schedule.warmup_steps to 1 to 5% of the steps (50 to 250), or find the least that trains with a sweep that has
# `search: schedule.warmup_steps`.
model:
  placement: pre
  n_layer: 12
  n_head: 12
  d_model: 768
  seq_len: 1024
  tie_embeddings: true
data:
  source: hf://datasets/HuggingFaceFW/fineweb-edu
  subset: sample-10BT
  max_tokens: 2.7e9  # what 5,000 steps read. Raise it with train.steps, or the run repeats its data
  vocab_size: 50304
  val_fraction: 0.005
optim:
  lr: 6.0e-4
schedule:
  min_lr: 6.0e-5
train:
  steps: 5000
  batch_size: 512
  eval_every: 250
  eval_tokens: 10485760
