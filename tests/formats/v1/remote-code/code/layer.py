import torch
from torch import nn

from longzoo.models.layers import Mixer, recurrence, register_mixer


@recurrence
def shift(previous, x):
    return previous, x


@recurrence
def mingru(h, gate, candidate):
    h = h + gate.sigmoid() * (candidate - h)
    return h, h


@register_mixer("stored")
class MinGRU(Mixer):
    def __init__(self, d_model, expand=2):
        super().__init__()
        self.in_proj, self.out_proj = nn.Linear(2 * d_model, 2 * expand * d_model), nn.Linear(expand * d_model, d_model)

    def zero_state(self, batch, device):
        """(h, (the previous input,)): any nesting will do."""
        h, previous = (torch.zeros(batch, width, device=device) for width in self.out_proj.weight.shape[::-1])
        return h, (previous,)

    def forward(self, x, state, context):
        h, (previous,) = state
        shifted, previous = shift(previous, x, context=context)
        gate, candidate = self.in_proj(torch.cat((x, shifted), -1)).chunk(2, -1)
        y, h = mingru(h, gate, candidate, context=context)
        return self.out_proj(y), (h, (previous,))
