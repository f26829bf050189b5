"""When a peer's kernel is chosen. The peers here are a few lines of PyTorch under the real packages' names."""

import json
import sys
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from corpora import PROSE
from launch import updates

from longzoo.__main__ import main
from longzoo.kernels import compat
from longzoo.kernels.conv import causal_conv1d
from longzoo.kernels.conv import peer as conv_peer
from longzoo.kernels.runtime import BackendError, peers, tuning
from longzoo.tools import tune


def convolve(x, weight, bias, initial_states, return_final_states, activation):
    past = x.new_zeros(*x.shape[:2], weight.shape[1] - 1) if initial_states is None else initial_states
    row, length = torch.cat((past, x), 2), x.shape[2]
    y = sum(row[..., tap : tap + length] * weight[:, tap, None] for tap in range(weight.shape[1]))
    return F.silu(y if bias is None else y + bias[:, None]).to(x.dtype), row[..., length:]


def delta_rule(q, k, v, g, beta, scale, initial_state, output_final_state):
    S, outputs = g.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]) if initial_state is None else initial_state, []
    for t in range(v.shape[1]):
        S, key = S * g[:, t, :, None, None].exp(), k[:, t, ..., None]
        S = S + key * (beta[:, t, :, None] * (v[:, t] - (key * S).sum(2)))[:, :, None]
        outputs.append(scale * (q[:, t, ..., None] * S).sum(2))
    return torch.stack(outputs, 1).to(v.dtype), S


def attention(q, k, v, softmax_scale, causal, window_size, alibi_slopes):
    keys = torch.arange(k.shape[1], device=q.device)
    distance = keys[-q.shape[1] :, None] - keys
    k, v = (x.float().repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q.float(), k) * (softmax_scale or q.shape[3] ** -0.5)
    scores = scores if alibi_slopes is None else scores - alibi_slopes[:, None, None] * distance
    hidden = (distance < 0) | (distance > (window_size[0] if window_size[0] >= 0 else len(keys)))
    return torch.einsum("bhij,bjhd->bihd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v).to(q.dtype)


@pytest.fixture(autouse=True)
def install(monkeypatch, tmp_path, watch):
    """`install(op, function)` returns the list of its calls' first arguments. No other peer is installed."""

    def forget():
        for cached in (peers._load, peers._self_check, tuning.table):
            cached.cache_clear()

    def give(op, function, version="1.0"):
        (module, name), calls = peers.describe(op).kernel.split(":"), []
        for part in (module.partition(".")[0], module):
            monkeypatch.setitem(sys.modules, part, types.SimpleNamespace(__version__=version))
        setattr(sys.modules[module], name, lambda *given, **named: calls.append(given[0]) or function(*given, **named))
        forget()
        return calls

    for package in ("mamba_ssm", "causal_conv1d", "flash_attn", "fla"):
        for name in {package, *(name for name in sys.modules if name.startswith(f"{package}."))}:
            monkeypatch.delitem(sys.modules, name, raising=False)
        monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setenv("LONGZOO_TUNING", str(tmp_path / "table.json"))
    monkeypatch.setattr(peers, "_warned", set())
    torch.use_deterministic_algorithms(False)
    forget()
    yield give
    forget()


def call(calls=(), channels=16, **options):
    """Checks one convolution, and returns how often the peer has been called by then, self-checks included."""
    x, weight = torch.randn(1, 9, channels, device="cuda"), torch.randn(channels, 4, device="cuda")
    y, state = causal_conv1d(x, weight, activation="silu", **options)
    expected = causal_conv1d(x.cpu(), weight.cpu(), activation="silu", backend="reference")
    torch.testing.assert_close((y.cpu(), state.cpu()), expected, rtol=1e-4, atol=1e-4)
    assert y.is_contiguous() and state.is_contiguous()
    return len(calls)


def test_a_peer_is_checked_once_for_each_width_and_then_serves(install):
    calls = install("conv", convolve)
    assert [call(calls), call(calls), call(calls, channels=24)] == [2, 3, 5]
    assert [x.shape[1] for x in calls] == [16, 16, 16, 24, 24]


def test_ours_runs_when_named_when_deterministic_and_for_what_the_peer_lacks(install, monkeypatch):
    calls = install("conv", convolve)
    call(backend="triton"), call(channels=12), call(reset=torch.zeros(1, 9, dtype=torch.bool, device="cuda"))
    with monkeypatch.context() as patch:
        patch.setenv("LONGZOO_BACKEND", "triton")
        call()
    torch.use_deterministic_algorithms(True)
    assert call(calls) == 0


def without_the_states_gradient(*arguments, **options):
    y, state = convolve(*arguments, **options)
    return y, state.detach() + 0 * state


@pytest.mark.parametrize(
    ("function", "fault"),
    [(without_the_states_gradient, "disagrees .*the gradient of x"), (lambda *_, **__: 1 / 0, "does not run .*Zero")],
)
def test_a_faulty_peer_gets_one_warning_and_no_call(install, function, fault):
    calls = install("conv", function)
    with pytest.warns(peers.PeerWarning, match=f"causal-conv1d 1.0 {fault}") as caught:
        assert [call(calls), call(calls)] == [1, 1]
    assert len(caught) == 1
    with pytest.raises(BackendError, match=fault):
        call(backend="peer")


def test_a_peer_that_does_not_load_is_named(monkeypatch, tmp_path):
    (tmp_path / "causal_conv1d.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    monkeypatch.syspath_prepend(tmp_path)
    del sys.modules["causal_conv1d"]
    with pytest.warns(peers.PeerWarning, match="causal-conv1d does not load .*undefined symbol"):
        call()


@pytest.mark.parametrize("wrapped", [False, True])
def test_our_own_stand_in_is_not_taken_for_the_peer(install, monkeypatch, wrapped):
    if wrapped:
        install("conv", compat.causal_conv1d_fn)
    else:
        monkeypatch.setitem(sys.modules, "causal_conv1d", compat)
    peers.take_served()
    with warnings.catch_warnings(action="error", category=peers.PeerWarning):
        call()
    assert peers.take_served() == {}
    with pytest.raises(BackendError, match="runs on longzoo's own kernels"):
        call(backend="peer")


def test_tune_gives_the_op_to_the_faster_side_and_doctor_says_which(install, monkeypatch, capsys, tmp_path):
    def said_by_doctor():
        main(["doctor", "--ops", "conv", "--dtypes", "bfloat16"])
        return next(line for line in capsys.readouterr().out.splitlines() if line.startswith("peer"))

    def race(ours, theirs):
        times = iter((ours, theirs))
        monkeypatch.setattr(tune, "seconds_per_call", lambda *_: next(times))
        main(["tune", "--ops", "conv", "--smoke"])
        tuning.table.cache_clear()

    monkeypatch.setitem(tune.CANDIDATES, "conv", {})
    monkeypatch.setattr("longzoo.kernels.conv.cases.CASES", [])
    monkeypatch.setitem(vars(conv_peer.PEER), "forms", [peers.Form((16, 4))])
    (tmp_path / "table.json").write_text(json.dumps({"format_version": 1, "settings": {"conv warps, 16 bits": 4}}))
    x, weight = torch.ones(1, 9, 16, device="cuda").bfloat16(), torch.ones(16, 4, device="cuda")
    assert "off for conv (bfloat16): causal-conv1d is not installed" in said_by_doctor()
    calls = install("conv", convolve)
    race(ours=1, theirs=2)
    assert "off for conv (bfloat16): `longzoo tune` found ours faster than causal-conv1d 1.0" in said_by_doctor()
    calls.clear(), causal_conv1d(x, weight, activation="silu")
    assert not calls
    install("conv", convolve, version="1.1")
    assert "on for conv (bfloat16): causal-conv1d 1.1" in said_by_doctor()
    calls = install("conv", convolve)
    race(ours=2, theirs=1)
    calls.clear(), causal_conv1d(x, weight, activation="silu")
    assert calls and tuning.table(x.device) == {"conv warps, 16 bits": 4}


def test_a_run_names_its_peers_and_has_the_cpus_loss_and_gradient(install, tmp_path, capsys, monkeypatch):
    def train(device):
        model = "lm --set d_model=32 mlp_width=32 n_layer=2 layers=gated_delta,attention --preset demo"
        sizes = "--seq-length 8 --global-batch-size 1 --max-steps 1 --eval-tokens 8 --sample-tokens 0 --warmup-steps 0"
        main(
            f"train {model} {sizes} --data {tmp_path}/a.txt --output-dir {tmp_path}/{device} --device {device}".split()
        )
        return updates(tmp_path / device, "loss", "grad_norm")

    (tmp_path / "a.txt").write_text(PROSE)
    monkeypatch.setitem(vars(peers.describe("delta")), "length", 4)  # of its self-check, which is a Python loop here
    install("conv", convolve), install("delta", delta_rule, "2.0"), install("attention", attention, "3.0")
    with pytest.warns(peers.PeerWarning, match="own kernels for norm"):  # which this flash-attn lacks
        torch.testing.assert_close(train("cuda"), train("cpu"), rtol=1e-2, atol=0)
    served = "flash-attn 3.0 for attention, causal-conv1d 1.0 for conv, fla 2.0 for delta"
    assert f"Kernels: {served}; ours for the rest" in capsys.readouterr().out
