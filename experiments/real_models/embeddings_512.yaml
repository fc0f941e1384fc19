# Is Peri-LN's lead only the size of its embeddings? The others start with embeddings as large as its norm makes them.
base:
  extends: model.yaml
  model: {embed_std: 1}
grid:
  model.placement: [pre, sandwich]
  optim.lr: [2.0e-3, 8.0e-3, 3.2e-2]
seeds: [0]
