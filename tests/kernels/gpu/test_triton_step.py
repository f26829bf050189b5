import pytest
import torch
from triton_checks import DEVICE, interpreter_only, watch  # noqa: F401
from zoo import tiny

from longzoo.kernels.runtime import selfcheck
from longzoo.models.decoding import Decoder
from longzoo.models.state import to


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_op_matches_the_reference(dtype):
    verdict = selfcheck.check(*selfcheck.cases("step"), "triton", DEVICE, dtype)
    assert verdict.passed, verdict


@torch.no_grad()
def decoded(model, rows, monkeypatch):
    ids = torch.randint(256, (rows, 13))
    expected, state = model.eval()(ids).logits[:, 10:], model(ids[:, :10]).state
    monkeypatch.setenv("LONGZOO_BACKEND", "triton")
    decoder = Decoder(model.to(DEVICE), to(state, DEVICE), 3)
    return torch.stack([decoder(column).cpu().clone() for column in ids[:, 10:].T.to(DEVICE)], 1), expected


@pytest.mark.parametrize(("kind", "rows"), [("hybrid", 2), ("mamba3", 1), ("qwen3.5", 1), ("megabyte", 5)])
def test_decoding_equals_one_pass(kind, rows, monkeypatch):
    torch.testing.assert_close(*decoded(tiny(kind), rows, monkeypatch), rtol=1e-4, atol=1e-4)


@interpreter_only
def test_elementwise_ops_share_kernels(watch, monkeypatch):  # noqa: F811
    decoded(tiny("mamba"), 1, monkeypatch)
    assert watch.kernels.count("linear") == 3 * (2 * 4 + 1) and watch.kernels.count("elementwise") <= 3 * (2 * 7 + 2)
