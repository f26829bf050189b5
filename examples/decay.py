"""A layer that shares the work of a row among ranks under --context-parallel: a leaky average, h = a·h + (1 − a)·x."""

import torch
from torch import nn

from longzoo.models.layers import Context, Mixer, recurrence, register_mixer


@recurrence
def average(h, x, *, a):
    h = a * h + (1 - a) * x
    return h, h


@register_mixer("leaky")
class Leaky(Mixer):
    context_parallel = True

    def __init__(self, d_model):
        super().__init__()
        self.memory, self.out_proj = nn.Parameter(torch.linspace(1, 5, d_model)), nn.Linear(d_model, d_model)

    def zero_state(self, batch, device):
        return torch.zeros(batch, len(self.memory), device=device)

    def forward(self, x, state, context):
        a, own = self.memory.sigmoid(), Context(reset=context.reset, mask=context.mask)
        if context.split is None:
            y, final = average(state, x, a=a, context=own)
        else:
            # This segment turns a state into aⁿ·state + added. The ranks exchange those two to find their starts.
            _, added = average(torch.zeros_like(state), x, a=a, context=own)
            entering, final = context.split.chain(state, (a ** x.shape[1]).expand_as(state), added)
            y, _ = average(entering, x, a=a, context=own)
        return self.out_proj(y), final
