"""Both recurrences, on all three backends, with rates up to the largest float."""

from functools import partial

import pytest
import torch
from op_checks import assert_matches, outputs_and_gradients
from triton_checks import normal, on_triton

from longzoo.kernels.scan import selective_scan
from longzoo.kernels.ssd import ssd


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])
@pytest.mark.parametrize("length", [1, 37])
@pytest.mark.parametrize("op", [ssd, selective_scan])
def test_any_finite_decay_gives_finite_results(op, length, backend):
    """Δ is 0 on padding, where softplus underflows, and in the unused end of a chunk."""
    torch.manual_seed(0)
    A, delta = -torch.tensor([torch.finfo().max, 2e38, 1e20, 1]), normal(2, length, 4)
    delta[0, ::3] = -200
    x = normal(2, length, 4, 1)
    tensors = {"x": x, "A": A} if op is ssd else {"u": x[..., 0], "A": A[:, None].repeat(1, 3)}
    tensors |= {"delta": delta, "B": normal(2, length, 3), "C": normal(2, length, 3)}
    tensors |= {"initial_state": 10 * normal(2, *x.shape[2 : 4 if op is ssd else 3], 3)}
    run = on_triton if backend == "triton" else partial(partial, backend=backend)
    exact = partial(op, delta_softplus=True, backend="reference")
    assert_matches(run(op, delta_softplus=True), exact, tensors | {"mask": torch.rand(2, length) < 0.8})
    stopped = outputs_and_gradients(run(op), tensors | {"delta": delta.relu()})  # the true dΔ is beyond float32
    assert all(result.isfinite().all() for result in stopped.values())
