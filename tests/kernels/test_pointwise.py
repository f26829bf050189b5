"""The native gate and rotation against torch's own ops in float64."""

import pytest
import torch
from op_checks import assert_matches
from torch.nn.functional import silu

from longzoo.kernels.pointwise import gated
from longzoo.models.layers.mlp import MLP
from longzoo.models.layers.rope import Rope

TYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(3, 50, 37), (2, 9, 4, 64), (5000,)])
def test_the_gate(shape, dtype):
    torch.manual_seed(0)
    x, gate = (4 * torch.randn(*shape[:-1], 2 * shape[-1])).to(dtype).chunk(2, -1)
    assert_matches(gated, lambda x, gate: x * silu(gate), {"x": x, "gate": gate})
    assert type(gated(x.detach().requires_grad_(), gate).grad_fn).__name__ == "longzoo_gatedBackward"


def test_a_gate_that_is_far_shut_or_open_has_finite_gradients_and_one_that_broadcasts_works():
    x, gate = torch.ones(64, 100), torch.linspace(-500, 500, 100)
    for own in (gate, gate.repeat(64, 1)):
        assert_matches(gated, lambda x, gate: x * silu(gate), {"x": x, "gate": own})


@pytest.mark.parametrize("frozen", [False, True])
def test_a_swiglu_that_computes_its_product_again_in_backward(frozen):
    torch.manual_seed(0)
    mlp = MLP(20, 70, joined="gate_up")

    def ours(x, joined, down):
        weights = {"joined_proj.weight": joined, "down_proj.weight": down.detach() if frozen else down}
        return torch.func.functional_call(mlp, weights, x), down + 0

    def plain(x, joined, down):
        gate, up = (x @ joined.T).chunk(2, -1)
        return (silu(gate) * up) @ (down.detach() if frozen else down).T, down + 0

    assert_matches(
        ours, plain, {"x": torch.randn(3, 40, 20), "joined": mlp.joined_proj.weight, "down": mlp.down_proj.weight}
    )


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("head_dim", "fraction"), [(64, 1.0), (38, 1.0), (56, 0.25)])
@pytest.mark.parametrize("positions", [torch.arange(45), torch.arange(2 * 50).view(2, 50)])
def test_the_rotation_is_a_product_of_complex_numbers(positions, head_dim, fraction, dtype):
    torch.manual_seed(0)
    rope, x = Rope(fraction=fraction, precise=True), torch.randn(2, 45, 3, head_dim).to(dtype).transpose(1, 2)
    n, rotation = rope.width(head_dim) // 2, rope.at(positions, head_dim)

    def turned(x):
        angles = positions[..., None, -45:, None] * rope.theta ** (-torch.arange(n).double() / n)
        pairs = torch.complex(x[..., :n], x[..., n : 2 * n]) * (1j * angles).exp()
        return torch.cat((pairs.real, pairs.imag, x[..., 2 * n :]), -1)

    assert_matches(rotation.apply, turned, {"x": x})
    assert "longzoo_rope" in type(rotation.apply(x.detach().requires_grad_()).grad_fn).__name__
