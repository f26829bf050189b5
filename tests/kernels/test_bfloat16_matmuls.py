"""The kernels' products in pairs of bfloat16, at sizes that are odd in every axis, against float64."""

import copy
from functools import partial

import pytest
import torch
from op_checks import assert_matches, assert_near

from longzoo.kernels.attention import span_attention
from longzoo.kernels.experts import expert_linear
from longzoo.kernels.linear.op import narrow_matmul
from longzoo.models.layers import Context
from longzoo.models.mamba import Mamba, MambaConfig


@pytest.fixture(autouse=True)
def _narrow(monkeypatch):
    monkeypatch.setenv("LONGZOO_MATMUL", "native")
    if not narrow_matmul(torch.bfloat16):
        pytest.skip("the kernels were built for a processor without bfloat16 products")
    torch.manual_seed(0)


@pytest.mark.parametrize(("tokens", "outputs", "inputs"), [(1, 1, 1), (77, 45, 33), (601, 17, 1031), (50, 530, 49)])
def test_products_of_bfloat16_numbers_lose_nothing_before_the_result_is_rounded(tokens, outputs, inputs):
    """The weight is float32 but holds bfloat16 values, so that its gradient shows the sums unrounded."""
    x, weight = torch.randn(tokens, 1, inputs).bfloat16(), torch.randn(2, outputs, inputs).bfloat16().float()
    chosen = torch.randint(2, (tokens, 1))
    ours, exact = partial(expert_linear, chosen=chosen), partial(expert_linear, chosen=chosen, backend="reference")
    assert_matches(ours, exact, {"x": x, "weight": weight})


@pytest.mark.parametrize(
    ("queries", "keys", "d", "window"), [(131, 131, 64, 131), (65, 200, 70, 50), (97, 97, 2, 1), (63, 64, 33, 7)]
)
def test_attention(queries, keys, d, window):
    stop = torch.arange(keys - queries + 1, keys + 1).repeat(2, 1)
    ranks = torch.arange(keys).repeat(2, 1)
    attend = partial(span_attention, first=stop - window, stop=stop, ranks=ranks, slopes=torch.rand(4) / 20)
    sizes = {"q": (queries, 4), "k": (keys, 2), "v": (keys, 2)}
    inputs = {name: torch.randn(2, *size, d).bfloat16() for name, size in sizes.items()}
    assert_matches(attend, partial(attend, backend="reference"), inputs)


def test_mambas_block_stays_fused_under_autocast_and_is_as_close_to_float64_as_torchs_ops():
    block = Mamba(MambaConfig(d_model=21, d_state=5, n_layer=1, vocab_size=8)).backbone.layers[0]
    streams, upstream = torch.randn(2, 3, 71, 21), torch.randn(3, 71, 21)

    def results(block, narrow):
        x, residual = streams.to(block.norm.weight.dtype, copy=True).requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, enabled=narrow):
            y = block(x, residual, block.mixer.zero_state(3, "cpu"), Context(fresh=True))[0]
        return [y, *torch.autograd.grad(y, [x, *block.parameters()], upstream.to(y.dtype))]

    exact, fused = results(copy.deepcopy(block).double(), False), results(block, True)
    assert type(fused[0].grad_fn).__name__ == "longzoo_mambaBackward"
    assert not torch.equal(fused[0], results(block, False)[0])
    block.mixer.register_forward_hook(lambda *_: None)
    apart = results(block, True)
    errors = [sum((x - y).norm() / y.norm() for x, y in zip(found, exact, strict=True)) for found in (fused, apart)]
    assert errors[0] < errors[1]
    for actual, wanted in zip(fused, exact, strict=True):
        assert_near(actual.bfloat16(), wanted)
