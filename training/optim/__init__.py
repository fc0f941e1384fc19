"""From a gradient to an update: clipping, the loss scale, the optimizers and the schedules."""
