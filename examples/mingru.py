"""A layer of one's own: minGRU (Feng et al. 2024) behind a token shift. docs/your-layer.md has the commands."""

import torch
from torch import nn

from longzoo.models.layers import Mixer, register_mixer


@register_mixer("mingru")
class MinGRU(Mixer):
    def __init__(self, d_model, expand=2):
        super().__init__()
        self.in_proj, self.out_proj = nn.Linear(2 * d_model, 2 * expand * d_model), nn.Linear(expand * d_model, d_model)

    def zero_state(self, batch, device):
        """(h, (the previous input,)): any nesting will do."""
        h, previous = (torch.zeros(batch, width, device=device) for width in self.out_proj.weight.shape[::-1])
        return h, (previous,)

    def forward(self, x, state, context):
        (h, (previous,)), ys = state, []
        for t in range(x.shape[1]):
            if context.reset is not None:  # a document starts from the zero state
                h, previous = (part * ~context.reset[:, t, None] for part in (h, previous))
            gate, candidate = self.in_proj(torch.cat((x[:, t], previous.to(x.dtype)), -1)).chunk(2, -1)
            real = 1 if context.mask is None else context.mask[:, t, None].float()  # padding leaves the state alone
            h = h + real * gate.sigmoid() * (candidate - h)
            previous = real * x[:, t] + (1 - real) * previous
            ys.append(h)
        return self.out_proj(torch.stack(ys, 1).to(x.dtype)), (h, (previous,))
