"""SwiGLU against the formula, differentiated by autograd."""

import pytest
import torch
from torch.nn import functional as F

from longzoo.models.layers import MLP


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_values_and_gradients_follow_the_formula(hooked, autocast):
    torch.manual_seed(0)
    layer, x, calls = MLP(12, 20), torch.randn(2, 5, 12, requires_grad=True), []
    if hooked:
        layer.down_proj.register_forward_hook(lambda *_: calls.append(1))
    gate, up, down = layer.parameters()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        outputs = layer(x), F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)
    grad = torch.randn_like(outputs[0])
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, (x, gate, up, down), grad)) for y in outputs))
    assert len(calls) == hooked
