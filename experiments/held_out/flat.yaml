# A model with GPT-2's parts, wider heads, and a learning rate that stays at its peak: 1.2M parameters in its blocks.
extends: common.yaml
model: {n_layer: 5, d_model: 144, n_head: 3, init: normal, norm: layernorm, mlp: gelu, tie_embeddings: true}
schedule: {name: wsd, warmup_steps: 60}
