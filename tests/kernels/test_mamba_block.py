"""The fused block against the same block, op by op and in float64."""

import copy
from functools import partial

import pytest
import torch
from op_checks import assert_near
from torch.utils.flop_counter import FlopCounterMode

from longzoo.kernels.mamba import cpu
from longzoo.models.layers import Context
from longzoo.models.mamba import Mamba, MambaConfig, SSMState

SHAPES = {  # batch, length, threads, config
    "one piece each": (4, 9, 2, dict(d_model=21, d_state=5, d_conv=3, conv_bias=False)),
    "tasks of several pieces": (26, 140, 3, dict(d_model=8, delta_ratio=0.5)),
    "one thread, several pieces": (3, 200, 1, dict(d_model=8, d_conv=1)),
    "threads share a row": (1, 150, 2, dict(d_model=150, d_state=19)),
    "one token": (3, 1, 2, dict(d_model=16)),
}


def results(block, inputs, context):
    x, residual, *state = leaves = [tensor.to(block.norm.weight.dtype, copy=True).requires_grad_() for tensor in inputs]
    y, total, state, _ = block(x, residual, SSMState(*state), context)
    outputs, generator = [y, total, *state], torch.Generator().manual_seed(1)
    loss = sum((out * torch.randn(out.shape, generator=generator)).sum() for out in outputs)
    return [*outputs, *torch.autograd.grad(loss, [*leaves, *block.parameters()])], type(y.grad_fn).__name__


@pytest.mark.filterwarnings("ignore::longzoo.kernels.runtime.FallbackWarning")
@pytest.mark.parametrize("flagged", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_values_and_gradients(shape, flagged, request):
    batch, length, threads, config = SHAPES[shape]
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    block = Mamba(MambaConfig(n_layer=1, vocab_size=8, dt_max=1.0, **config)).backbone.layers[0]
    for weight in block.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    streams = torch.randn(2, batch, length, config["d_model"])
    inputs = [*streams, *map(torch.randn_like, block.mixer.zero_state(batch, "cpu"))]
    mask = torch.rand(batch, length) < 0.8
    context = Context((torch.rand(batch, length) < 0.1) & mask, mask) if flagged else Context()

    ours, node = results(block, inputs, context)
    expected, other_node = results(copy.deepcopy(block).double(), inputs, context)
    assert node == "longzoo_mambaBackward" != other_node
    for actual, wanted in zip(ours, expected, strict=True):
        assert_near(actual, wanted)
    assert all(map(torch.equal, ours, results(block, inputs, context)[0]))
    with torch.no_grad():
        assert torch.equal(block(*inputs[:2], SSMState(*inputs[2:]), context)[0], ours[0])


def test_a_tracer_of_one_token_sees_the_modules_own_ops():
    block = Mamba(MambaConfig(d_model=8, n_layer=1, vocab_size=8)).backbone.layers[0]
    with FlopCounterMode(display=False) as counter:
        block(*torch.randn(2, 1, 1, 8), block.mixer.zero_state(1, "cpu"), Context())
    assert counter.get_total_flops() == 2 * (8 * 32 + 16 * 33 + 1 * 16 + 16 * 8)  # the four projections


def test_the_op_can_be_traced():
    block = Mamba(MambaConfig(d_model=8, n_layer=1, vocab_size=8)).backbone.layers[0]
    m, streams = block.mixer, torch.randn(2, 2, 5, 8, requires_grad=True)
    weights = [block.norm.weight, m.in_proj.weight, *m.conv1d.parameters(), m.x_proj.weight, *m.dt_proj.parameters()]
    tensors = [*streams, *weights, m.A_log, m.D, m.out_proj.weight]
    torch.library.opcheck(cpu.KERNEL.forward_op, ("cpu", *tensors, None, None, None, None, 1e-5, 1.0, False, True))


def test_a_weight_of_the_wrong_shape_is_named():
    model = Mamba(MambaConfig(d_model=8, n_layer=1, vocab_size=8))
    model.backbone.layers[0].mixer.D.data = torch.ones(3)
    with pytest.raises(ValueError, match=r"D must have shape \(16,\)"):
        model(torch.zeros(1, 4, dtype=torch.int64))
