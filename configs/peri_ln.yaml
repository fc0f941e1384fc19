# Peri-LN: Sandwich's block, and a norm on the embeddings.
extends: pre_rmsnorm.yaml
model:
  placement: peri
