"""Offsets beyond 2^31, grids beyond 65,535, and the checks that would notice if either went wrong."""

import mmap

import pytest
import torch
from op_checks import assert_near
from triton_checks import DEVICE, assert_agrees, interpreter_only, on_triton, only_the_ends, tl, triton, watch  # noqa: F401

import gpu_workloads as sized  # isort: skip (it needs Triton)
from longzoo.kernels.conv import causal_conv1d
from longzoo.kernels.cross_entropy import cross_entropy
from longzoo.kernels.cross_entropy.options import Options
from longzoo.kernels.delta import gated_delta_rule
from longzoo.kernels.hsa import hsa, select_chunks
from longzoo.kernels.norm import rms_norm
from longzoo.kernels.scan import selective_scan
from longzoo.kernels.ssd import ssd

pytestmark = interpreter_only
HALF = torch.bfloat16
PLAIN = Options(-100, 0.0, 0.0, 1.0, 0.0)

GIANTS = {  # each has tensors of more than 2^32 elements
    "scan": lambda batch, length: sized.run_scan(HALF, batch, length, 1536, train=True),
    "scan, decoding": lambda batch, length: sized.run_scan(HALF, batch * length, 1, 1536, train=False),
    "conv": lambda batch, length: sized.run_conv(HALF, 1536, 3072, 4, False, batch, length),
    "norm": lambda batch, length: sized.run_norm(HALF, 1536, False, batch * length),
    "cross entropy": lambda batch, length: sized.run_cross_entropy(HALF, 50280, PLAIN, batch * length),
    "ssd": lambda batch, length: sized.run_ssd(HALF, batch, length, 32, 64, 128, train=True),
    "delta": lambda batch, length: sized.run_delta(HALF, length, 8, 16, 128, batch),
    "hsa": lambda batch, length: sized.run_attend(HALF, 16, 1, 64, False, batch, length),
    "select": lambda batch, length: sized.run_select(HALF, length, length // 64, True, batch),
}  # fmt: skip


@pytest.mark.parametrize("name", GIANTS)
@pytest.mark.parametrize(("batch", "length"), [(1, 1 << 23), (1 << 17, 64)])
def test_no_index_wraps_at_giant_sizes(watch, name, batch, length):  # noqa: F811
    """A dry run of the first and last programs and turns of each loop, forward and backward."""
    watch.dry = True
    with only_the_ends(inside_kernels=True):
        GIANTS[name](batch, length)
    assert watch.furthest > 2 * 2**32
    assert batch == 1 or max(programs for _, programs in watch.launches) > 65535


def small(name):
    """An op, its bfloat16 arguments, which all have the batch first, and its other arguments."""

    def draw(*shape):
        return torch.randn(3, *shape).to(HALF)

    def chosen_scores(backend, **arguments):
        return select_chunks(**arguments, backend=backend).scores

    steps = {"A": -torch.rand(3), "delta_softplus": True}
    return {
        "scan": (
            selective_scan,
            {name: draw(3, 3) for name in ("u", "delta", "z", "B", "C")},
            steps | {"A": -torch.rand(3, 3)},
        ),
        "conv": (causal_conv1d, {"x": draw(3, 3)}, {"weight": torch.randn(3, 2)}),
        "norm": (rms_norm, {"x": draw(600), "gate": draw(600)}, {"weight": torch.randn(600)}),
        "cross entropy": (cross_entropy, {"logits": draw(2100), "target": torch.arange(3)}, {"reduction": "none"}),
        "ssd": (ssd, {"x": draw(3, 3, 2), "delta": draw(3, 3), "B": draw(3, 2), "C": draw(3, 2)}, steps),
        "delta": (
            gated_delta_rule,
            {name: draw(3, 3, 2) / 2 for name in "qkv"}
            | {"log_decay": -draw(3, 3).abs(), "beta": draw(3, 3).sigmoid()},
            {},
        ),
        "hsa": (
            hsa,
            {"q": draw(3, 1, 2), "k": draw(3, 3, 1, 2), "v": draw(3, 3, 1, 2)}
            | {"indices": torch.full((3, 3, 1, 1), 2), "weights": torch.rand(3, 3, 1, 1)},
            {},
        ),
        "select": (
            chosen_scores,
            {"query": draw(3, 1, 2), "landmarks": draw(3, 1, 2), "visible": torch.full((3, 3), 3)},
            {"top_k": 3},
        ),
    }[name]


OPS = ["scan", "conv", "norm", "cross entropy", "ssd", "delta", "hsa", "select"]


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("axis", [0, 1])
def test_values_at_offsets_beyond_two_to_the_31(tmp_path, name, axis):
    function, tensors, options = small(name)
    with (tmp_path / "sparse").open("w+b") as file:
        file.truncate(2**32 + 2**20)  # pages that are never touched cost nothing
        memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=HALF)
    (tmp_path / "sparse").unlink()
    for number, (key, tensor) in enumerate(tensors.items()):
        if tensor.dtype == HALF and axis < tensor.dim() - 1:
            strides = [2**30 + 1 if i == axis else stride for i, stride in enumerate(tensor.stride())]
            tensors[key] = memory.as_strided(tensor.shape, strides, 10000 * number).copy_(tensor)
    assert_agrees(function, tensors, dtype=HALF, **options)


@pytest.mark.parametrize("name", OPS)
def test_values_in_a_grid_beyond_65535(watch, name):  # noqa: F811
    function, tensors, options = small(name)
    torch._C._set_deterministic_algorithms(False)  # which would touch all of each output
    with only_the_ends(inside_kernels=False):
        many = {key: tensor[:1].expand(66000, *tensor.shape[1:]) for key, tensor in tensors.items()}
        actual = on_triton(function, **options)(**many)
    expected = function(**tensors, **options, backend="reference")
    assert_near(actual[0][-1], (expected[0] if isinstance(expected, tuple) else expected)[0].double(), tolerance=2e-2)
    assert watch.launches[-1][1] > 65535


@triton.jit
def faulty(out, size, FAULT: tl.constexpr):
    program = tl.program_id(0)
    if FAULT == "out of bounds":
        tl.load(out + program + size)
    elif FAULT == "same cell":
        tl.store(out, 1.0)
    else:
        tl.store(out + program * size * 2**30 * 0 + program, 1.0)


@pytest.mark.parametrize("fault", ["out of bounds", "same cell", "wrapped"])
def test_the_checks_notice_faults(fault):
    with pytest.raises(Exception, match=fault):
        faulty[(2,)](torch.zeros(4, device=DEVICE), 4, fault)
