"""The experts' linear map, on every backend, against a matrix gathered for each slot in float64."""

import pytest
import torch

from longzoo.kernels.experts import expert_linear


def run(function, x, weight, upstream):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = function(x, weight)
    return [y, *torch.autograd.grad(y, (x, weight), upstream.to(y.dtype))]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("tokens", "slots", "own_slots", "experts", "outputs", "inputs", "summed"),
    [
        (1, 1, 1, 1, 1, 1, False),
        (3, 4, 1, 9, 70, 33, False),
        (1100, 2, 2, 3, 17, 20, True),  # several batches for each expert
        (40, 3, 1, 2, 600, 300, True),
        (200, 3, 3, 5, 130, 90, False),
    ],
)
def test_values_and_gradients(backend, dtype, tokens, slots, own_slots, experts, outputs, inputs, summed):
    torch.manual_seed(0)
    x = torch.randn(1, tokens, own_slots, 2 * inputs).to(dtype)[..., :inputs]
    weight, chosen = torch.randn(experts, outputs, inputs).to(dtype), torch.randint(-1, experts, (1, tokens, slots))
    chosen[0, 0, 0] = 0
    upstream = torch.randn(1, tokens, *([] if summed else [slots]), outputs).to(dtype)

    def gathered(x, weight):
        y = (weight[chosen] @ x[..., None])[..., 0] * (chosen >= 0)[..., None]
        return y.sum(2) if summed else y

    found = run(lambda *both: expert_linear(*both, chosen, summed=summed, backend=backend), x, weight, upstream)
    for actual, wanted in zip(found, run(gathered, x.double(), weight.double(), upstream), strict=True):
        assert actual.dtype == dtype
        assert (actual - wanted).abs().max() <= (1e-5 if dtype == torch.float32 else 2e-2) * wanted.abs().max()


def test_the_threads_change_no_bit_and_nan_in_an_empty_slot_stays_there():
    torch.manual_seed(0)
    x, weight, chosen = torch.randn(900, 2, 64), torch.randn(4, 96, 64), torch.randint(-1, 4, (900, 2))
    x[chosen < 0], upstream, threads, results = torch.nan, torch.randn(900, 96), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(run(lambda *both: expert_linear(*both, chosen, summed=True), x, weight, upstream))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_shapes_that_do_not_fit_are_refused():
    x, weight, chosen = torch.randn(5, 3, 8), torch.randn(4, 6, 8), torch.zeros(5, 2, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"x .*\(5, 2, 8\)"):
        expert_linear(x, weight, chosen)
    with pytest.raises(TypeError, match="chosen must be"):
        expert_linear(x[:, :2], weight, chosen.float())
