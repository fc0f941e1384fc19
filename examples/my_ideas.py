"""A norm and an optimizer of your own. Add to a run: plugins=[examples/my_ideas.py] model.norm=tanh optim.name=lion"""

import torch

import normlab


@normlab.register_norm("tanh")
class DynamicTanh(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.alpha = torch.nn.Parameter(torch.tensor(0.5))
        self.gain = torch.nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.gain * torch.tanh(self.alpha * x)


@normlab.register_optimizer("lion")
class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr, betas=(0.9, 0.99), weight_decay=0.1):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for p in group["params"]:
                momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
                p.mul_(1 - group["lr"] * group["weight_decay"])
                p.sub_(momentum.lerp(p.grad, 1 - beta1).sign(), alpha=group["lr"])
                momentum.lerp_(p.grad, 1 - beta2)
