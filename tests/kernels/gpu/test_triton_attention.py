import pytest
import torch
from attention_cases import by_definition, filled, random_case
from op_checks import assert_near
from triton_checks import DEVICE, DTYPES, assert_agrees, interpreter_only, normal, watch  # noqa: F401
from zoo import tiny

from longzoo.kernels.attention import gpu, span_attention
from longzoo.kernels.nsa import block_attention
from longzoo.models.layers.attend import attend
from longzoo.models.layers.cache import extend_timeline


@pytest.mark.parametrize("dtype", DTYPES)
def test_spans_in_every_type_at_ragged_sizes(dtype):
    inputs = {"q": normal(2, 67, 4, 20, dtype=dtype)} | {name: normal(2, 70, 2, 20, dtype=dtype) for name in "kv"}
    stop = torch.randint(1, 71, (2, 67)).sort().values
    assert_agrees(span_attention, inputs | {"first": (stop - 1) // 40 * 40, "stop": stop}, "sliced", dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_blocks_in_every_type_at_ragged_sizes(dtype):
    inputs = {"q": normal(2, 3, 36, 20, dtype=dtype)} | {name: normal(2, 3, 35, 2, 20, dtype=dtype) for name in "kv"}
    indices = torch.cat((torch.randint(-1, 3, (2, 3, 2, 1)), torch.randint(3, (2, 3, 2, 1))), -1)
    assert_agrees(block_attention, inputs | {"indices": indices}, "sliced", dtype)


@pytest.mark.parametrize("causal", [True, False])
def test_documents_padding_windows_and_alibi_follow_the_definition(causal, monkeypatch):
    monkeypatch.setenv("LONGZOO_BACKEND", "triton")
    for seed in range(14):
        q, k, v, reset, mask, window, slopes = random_case(seed)
        real, late = filled(mask, True, q), slice(seed % 2 * q.shape[2] // 3, None)  # as if the rest were cached
        expected = by_definition(q, k, v, filled(reset, False, q), real, causal, window, slopes)[:, :, late]
        *inputs, reset, mask, slopes = (x if x is None else x.to(DEVICE) for x in (q, k, v, reset, mask, slopes))
        timeline = extend_timeline(None, inputs[0][:, 0], reset=reset, mask=mask)
        ours = attend(inputs[0][:, :, late], *inputs[1:], timeline, causal=causal, window=window, slopes=slopes)
        ours, grad = ours.cpu() * real[:, None, late, None], torch.randn_like(expected)
        results = ((out, *torch.autograd.grad(out, (q, k, v), grad)) for out in (ours, expected))
        torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


@interpreter_only
def test_work_follows_the_spans_not_the_row(monkeypatch):
    tiles, scores = [], gpu._scores
    monkeypatch.setattr(gpu, "_scores", lambda *given: tiles.append(1) or scores(*given))
    x, stop = normal(1, 512, 1, 16, dtype=torch.float16).to(DEVICE), torch.arange(1, 513, device=DEVICE)[None]
    span_attention(x.requires_grad_(), x, x, (stop - 1) // 128 * 128, stop, backend="triton")[0].sum().backward()
    assert len(tiles) == 3 * 4 * 6  # passes, documents, and tiles of 64 × 32 in each one's triangle


def test_nsa_equals_its_cpu_form(monkeypatch):
    model, ids = tiny("mamba-nsa", num_hidden_layers=1, nsa_layers=[1], sw_layers=[]), torch.randint(256, (2, 27))
    reset, mask = (torch.arange(27) == 3).expand(2, -1), torch.arange(27) >= torch.tensor([[0], [5]])

    def results(device):
        x, starts, real = (tensor.to(device) for tensor in (ids, reset, mask))
        loss = model.to(device)(x, targets=x, reset=starts, mask=real).loss
        return [x.cpu() for x in (loss, *torch.autograd.grad(loss, list(model.parameters())))]

    expected = results("cpu")
    monkeypatch.setenv("LONGZOO_BACKEND", "triton")
    for pair in zip(results(DEVICE), expected, strict=True):
        assert_near(*pair)
