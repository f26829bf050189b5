"""A layer that works under --context-parallel: a leaky average, h = a·h + (1 − a)·x."""

import torch
from torch import nn

from longzoo.models.layers import Mixer, register_mixer


@register_mixer("leaky")
class Leaky(Mixer):
    context_parallel = True

    def __init__(self, d_model):
        super().__init__()
        self.memory, self.out_proj = nn.Parameter(torch.linspace(1, 5, d_model)), nn.Linear(d_model, d_model)

    def zero_state(self, batch, device):
        return torch.zeros(batch, len(self.memory), device=device)

    def forward(self, x, state, context):
        if context.split is None:
            return self.run(x, state, context)
        added = self.run(x, torch.zeros_like(state), context)[1]
        decay = (self.memory.sigmoid() ** x.shape[1]).expand_as(state)
        entering, final = context.split.chain(state, decay, added)
        return self.run(x, entering, context)[0], final

    def run(self, x, h, context):
        a, ys = self.memory.sigmoid(), []
        for t in range(x.shape[1]):
            new = (a * h if context.reset is None else a * h * ~context.reset[:, t, None]) + (1 - a) * x[:, t]
            h = new if context.mask is None else new.where(context.mask[:, t, None], h)
            ys.append(h)
        return self.out_proj(torch.stack(ys, 1).to(x.dtype)), h
