"""8-bit weights: the numbers against the gguf library's Q8_0, and the native kernel against float64."""

import platform

import gguf
import pytest
import torch
import torch.nn.functional as F
from op_checks import threads

from longzoo.kernels.experts import expert_linear
from longzoo.kernels.int8 import cpu, int8_embedding, int8_expert_linear, int8_linear, pack, unpack
from longzoo.kernels.runtime import BackendError, Library, native, selfcheck
from longzoo.kernels.step import Program


def q8_0(weight):
    kind, padded = gguf.GGMLQuantizationType.Q8_0, F.pad(weight, (0, -weight.shape[-1] % 32))
    return torch.from_numpy(gguf.dequantize(gguf.quantize(padded.numpy(), kind), kind))[..., : weight.shape[-1]]


def assert_near(actual, expected):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() < 1e-4 * expected.abs().max()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(1, 1), (50, 70), (3, 17, 64), (2100, 96)])
def test_the_weights_are_those_of_q8_0(shape):
    weight = torch.randn(shape).bfloat16().float()  # whose few digits make for ties
    weight *= 10.0 ** torch.randint(-6, 4, (*shape[:-1], 1))
    weight[..., 1:2, :32] = 0
    assert torch.equal(unpack(pack(weight), *shape[-2:]), q8_0(weight))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e7])
def test_a_weight_that_has_no_scale_is_refused(value):
    with pytest.raises(ValueError, match="must be finite"):
        pack(torch.tensor([[1.0, value]]))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (1, 300, 96), (9, 33, 31), (203, 150, 200)])
def test_products_and_rows(rows, outputs, inputs, backend):
    weight, bias = torch.randn(outputs, inputs), torch.randn(outputs, 2)[:, 0]
    x, packed = torch.randn(rows, inputs + 3)[:, 3:], pack(weight)
    expected = F.linear(x.double(), q8_0(weight).double(), bias.double())
    assert_near(int8_linear(x, packed, outputs, bias, backend=backend), expected)
    assert int8_linear(x[:0], packed, outputs, backend=backend).shape == (0, outputs)
    ids = torch.randint(outputs, (rows, 4), dtype=torch.int32)[:, ::2]
    assert torch.equal(int8_embedding(ids, packed, outputs, inputs, backend=backend), q8_0(weight)[ids])


@pytest.mark.parametrize(("own_slots", "summed"), [(1, False), (3, True)])
def test_experts(own_slots, summed):
    weight, x, chosen = torch.randn(5, 40, 70), torch.randn(2, 11, own_slots, 70), torch.randint(-1, 6, (2, 11, 3))
    expected = expert_linear(x.double(), q8_0(weight).double(), chosen, summed=summed, backend="reference")
    assert_near(int8_expert_linear(x, pack(weight), 40, chosen, summed=summed), expected)


def test_the_largest_products_do_not_overflow():
    signs = torch.tensor([1.0, -1.0])[:, None].expand(2, 64)
    assert_near(int8_linear(signs, pack(127 * signs), 2), 127 * signs @ signs.T)


def test_an_outlier_costs_no_digits_outside_its_block():
    weight, x = torch.randn(20, 96), torch.randn(4, 96)
    weight[:, :32], x[:, 5] = 0, 1e6
    assert_near(int8_linear(x, pack(weight), 20), x.double() @ q8_0(weight).double().T)


def test_a_row_depends_on_no_other_row_and_not_on_the_threads():
    x, packed = torch.randn(110, 200), pack(torch.randn(170, 200))
    x[3, 199], x[4, 0], x[5] = torch.nan, torch.inf, 0
    alone = torch.stack([int8_linear(row, packed, 170) for row in x])
    assert not alone[3:5].isfinite().any() and not alone[5].any() and alone[5:].isfinite().all()
    for count in (1, 3):
        with threads(count):
            torch.testing.assert_close(int8_linear(x, packed, 170), alone, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 100])
def test_decoding_on_several_threads_gives_the_same_bits(rows):
    x, packed, chosen = torch.randn(rows, 1, 200), pack(torch.randn(3, 700, 200)), torch.randint(-1, 3, (rows, 5))
    with threads(3):
        p = Program(rows, 1, x.device, "cpu")
        dense, sparse = p.int8_linear(x[:, 0], packed[0], 700), p.int8_experts(x, packed, 700, chosen.float())
        p.run()
    assert torch.equal(dense, int8_linear(x[:, 0], packed[0], 700))
    assert torch.equal(sparse, int8_expert_linear(x, packed, 700, chosen))


@pytest.mark.skipif(platform.machine() != "x86_64" or " avx2 " not in native.processor(), reason="needs AVX2")
@pytest.mark.parametrize("flags", ["-march=haswell", "-march=x86-64", "-march=x86-64 -U__SSE2__"])
def test_other_instruction_sets(monkeypatch, flags):
    """The last is the portable code."""
    monkeypatch.setenv("LONGZOO_CXXFLAGS", flags)
    monkeypatch.setattr(cpu, "LIBRARY", Library(cpu.LIBRARY.source, cpu.LIBRARY.source.with_name("dot.h")))
    assert cpu.LIBRARY.lanes == (8 if "haswell" in flags else 4)
    for case in selfcheck.cases("int8"):
        assert selfcheck.check(case, "cpu", selfcheck.CPU, torch.float32).passed, case.name


def test_the_ops_are_registered_for_tracing():
    x, packed, ops = torch.randn(3, 1, 40), pack(torch.randn(2, 20, 40)), torch.ops.longzoo
    ids, checks = torch.randint(2, (3, 2)), ("test_schema", "test_faketensor")
    torch.library.opcheck(ops.int8_linear, ("cpu", x, packed[0], 20, None), test_utils=checks)
    torch.library.opcheck(ops.int8_experts, ("cpu", x, packed, 20, ids), test_utils=checks)
    torch.library.opcheck(ops.int8_embedding, ("cpu", ids, packed[0], 20, 40), test_utils=checks)


def test_mistakes():
    x, packed = torch.randn(2, 40), pack(torch.randn(20, 40))
    with pytest.raises(ValueError, match=r"a packed matrix of \(33, 40\) must have shape"):
        int8_linear(x, packed, 33)
    with pytest.raises(TypeError, match="contiguous int8"):
        int8_linear(x, packed.float(), 20)
    with pytest.raises(ValueError, match="on a CPU only, not on meta"):
        int8_linear(x.to("meta"), packed.to("meta"), 20)
    with pytest.raises(BackendError, match="only a CPU has a kernel"):
        int8_linear(x, packed, 20, backend="triton")
    for row in (-1, 20):  # the second is in the padding of the last tile
        with pytest.raises(IndexError, match=f"index {row} is outside"):
            int8_embedding(torch.tensor([row]), packed, 20, 40)
