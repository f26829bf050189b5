"""A mixer with all that the trainer must not trip over. As a script it makes several `train lm` runs in one process."""

import json
import sys

import torch
import torch.distributed as dist
from torch import nn

from longzoo.models.layers import Mixer, register_mixer
from longzoo.train.lm import main


@register_mixer("rotor")
class Rotor(Mixer):
    """Its state is complex, and a count that float32 cannot hold."""

    def __init__(self, d_model):
        super().__init__()
        self.proj, self.gain = nn.Linear(d_model, d_model), nn.Parameter(torch.rand(d_model), requires_grad=False)
        self.register_buffer("angle", torch.rand(d_model))

    def zero_state(self, batch, device):
        h = torch.zeros(batch, len(self.angle), dtype=torch.complex64, device=device)
        return h, torch.full((batch,), 2**40 + 1, device=device)

    def forward(self, x, state, context):
        (h, count), ys = state, []
        for u in self.proj(x).unbind(1):
            h, count = 0.95 * torch.exp(1j * self.angle) * h + u, count + 1
            ys.append(h.imag * self.gain * (count % 7)[:, None])
        return torch.stack(ys, 1), (h, count)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for flags in json.loads(sys.argv[1]):
        main(flags)
    dist.destroy_process_group()
