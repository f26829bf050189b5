import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from op_checks import LAYOUTS, assert_matches, assert_near, outputs_and_gradients, threads
from torch.utils.flop_counter import FlopCounterMode

from longzoo.kernels.linear import linear
from longzoo.kernels.linear.op import native_matmul
from longzoo.kernels.runtime import BackendError

SIZES = st.sampled_from([1, 2, 3, 7, 8, 9, 16, 47, 65, 300, 530])


@pytest.fixture(scope="module", autouse=True)
def _native_on_any_processor():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LONGZOO_MATMUL", "native")
        yield


def torch_linear(x, weight, bias=None):
    return F.linear(x, weight, bias)


def make(rows=(2, 50), width=70, outputs=90):
    torch.manual_seed(0)
    return {"x": torch.randn(*rows, width), "weight": torch.randn(outputs, width), "bias": torch.randn(outputs)}


@settings(max_examples=120)
@given(SIZES, SIZES, SIZES, st.booleans(), st.sampled_from(LAYOUTS), st.sampled_from([1, 3]))
def test_matches_torch(rows, width, outputs, biased, layout, count):
    inputs = make((rows,), width, outputs) | ({} if biased else {"bias": None})
    assert native_matmul(*inputs.values())
    with threads(count):
        assert_matches(linear, torch_linear, inputs, layout)


@pytest.mark.parametrize("rows", [(), (2, 3, 5), (0,)])
def test_leading_axes(rows):
    assert_matches(linear, torch_linear, make(rows))


def test_broadcast_gradient_and_second_derivative():
    results = []
    for function in (linear, torch_linear):
        x, weight, bias = (tensor.requires_grad_() for tensor in make().values())
        (dx,) = torch.autograd.grad(function(x, weight, bias).relu_().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(dx.square().sum() + function(x, weight).sum(), weight)[0])
    assert_near(*results)


def test_result_does_not_depend_on_threads():
    results = []
    for count in (1, 2, 5):
        with threads(count):
            results.append(outputs_and_gradients(linear, make((600,), 300, 200) | {"bias": None}))
    assert all(torch.equal(result[name], results[0][name]) for result in results for name in result)


def test_everything_else_is_left_to_torch(monkeypatch):
    inputs = make()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(linear(**inputs), torch_linear(**inputs))
    with FlopCounterMode(display=False) as counter:
        linear(**inputs)
    assert counter.get_total_flops() == 2 * 100 * 70 * 90
    assert linear(*(x.to("meta") for x in inputs.values())).shape == (2, 50, 90)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        linear(inputs["x"], inputs["weight"].T)
    monkeypatch.setenv("LONGZOO_MATMUL", "torch")
    assert not native_matmul(*inputs.values())
    monkeypatch.setenv("LONGZOO_MATMUL", "fast")
    with pytest.raises(BackendError, match="LONGZOO_MATMUL is 'fast'"):
        linear(**inputs)
