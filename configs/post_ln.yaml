# Post-LN, as in the first Transformer: N(x + F(x)).
extends: pre_rmsnorm.yaml
model:
  placement: post
  norm: layernorm
