import torch
from torch import nn

from longzoo.models.layers import Mixer, recurrence, register_mixer


@recurrence
def step(S, q, k, v, decay, beta):  # one token of one head: S is a matrix, beta a number, and the rest are vectors
    k = k * torch.rsqrt(k @ k + 1e-6)
    S = (decay[:, None] + 4).sigmoid() * S
    S = S + torch.outer(k, beta.sigmoid() * (v - k @ S))
    return q @ S, S


@register_mixer("my_kda")
class KDA(Mixer):  # the delta rule with a decay per channel, as in Kimi Linear (2025)
    def __init__(self, d_model, size=32):
        super().__init__()
        self.heads, self.size = d_model // size, size
        self.project, self.out = nn.Linear(d_model, self.heads * (4 * size + 1)), nn.Linear(d_model, d_model)

    def zero_state(self, batch, device):
        return torch.zeros(batch, self.heads, self.size, self.size, device=device)

    def forward(self, x, state, context):
        *vectors, beta = self.project(x).unflatten(-1, (self.heads, -1)).split(self.size, -1)
        y, state = step(state, *vectors, beta[..., 0], context=context)
        return self.out(y.flatten(2)), state
