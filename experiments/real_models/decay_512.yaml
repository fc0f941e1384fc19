# Is the plateau at high learning rates the weight decay's doing? Here the decay does not grow with the learning rate.
base:
  extends: model.yaml
  optim: {independent_decay: true, weight_decay: 1.0e-4}
grid:
  model.placement: [pre, sandwich, peri]
  optim.lr: [8.0e-3, 3.2e-2]
seeds: [0]
