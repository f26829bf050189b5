"""Each peer's wrapper against the real package: its signature, its PyTorch reference, and its Triton kernels.

tests/on_gpu/test_peers_on_gpu.py tests when a peer is chosen.
"""

import builtins
import dataclasses
import inspect
import sys
from functools import partial

import pytest
import torch
import triton_checks
from op_checks import assert_matches
from real_peers import importing_peers

from longzoo.kernels.norm import rms_norm
from longzoo.kernels.runtime import BackendError, peers, selfcheck
from longzoo.kernels.runtime.peers import Form
from longzoo.kernels.ssd import peer as ssd_peer
from longzoo.models.layers.attend import alibi_slopes, attend
from longzoo.tools.benchmarks import Setup
from longzoo.tools.benchmarks.case import as_work
from longzoo.tools.benchmarks.cases import conv, hybrids, mamba2, norm, scan

CPU = torch.device("cpu")
BENCHMARKS = {"scan": scan.scan, "conv": conv.conv, "norm": norm.norm, "ssd": mamba2.ssd, "delta": hybrids.delta}


@pytest.fixture(scope="module")
def load():
    with importing_peers() as importer:
        yield importer


@pytest.fixture
def install(load, monkeypatch):
    """`install(op)` gives the op the package's real function, and `install(op, body)` one with its signature.

    The peer then takes float32, in which a wrong wrapper cannot hide behind rounding.
    """
    described, kernels = {op: peers.describe(op) for op in peers.OPS}, {}
    monkeypatch.setattr(peers, "describe", lambda op: dataclasses.replace(described[op], dtypes=[torch.float32]))
    monkeypatch.setattr(peers, "_load", kernels.get)
    monkeypatch.setattr(peers, "_self_check", lambda *_: None)

    def give(op, body=None):
        module, name = described[op].kernel.split(":")
        real = getattr(load(module), name)

        def call(*arguments, **keywords):
            bound = inspect.signature(real).bind(*arguments, **keywords)
            assert not bound.arguments.get("kwargs"), "a keyword would be swallowed"
            bound.apply_defaults()
            return body(**bound.arguments)

        kernels[op] = call if body else real
        return load(module)

    return give


@pytest.fixture
def by_references(install, load):
    """`by_references(op)` computes the peer's function by the package's own plain PyTorch."""

    def scan(u, delta, A, B, C, D, z, delta_bias, **options):
        assert {x.dtype for x in (A, D, delta_bias) if x is not None} == {torch.float32}
        reference = load("mamba_ssm.ops.selective_scan_interface").selective_scan_ref
        return reference(u, delta, A, B, C, D, z, delta_bias, **options)

    def conv(x, weight, bias, initial_states, **options):
        def require_channel_last(tensor):  # as the CUDA extension does
            assert tensor.stride(1) == 1 and tensor.stride(0) % 8 == tensor.stride(2) % 8 == 0

        require_channel_last(x)
        assert bias is None or bias.dtype == weight.dtype
        assert initial_states is None or (initial_states.dtype, initial_states.stride(1)) == (x.dtype, 1)
        reference = load("causal_conv1d.causal_conv1d_interface").causal_conv1d_ref
        y, state = reference(x, weight, bias, initial_states=initial_states, **options)
        y.register_hook(require_channel_last)
        return y, state

    def norm(x, weight, bias, residual, eps, prenorm, **unused):
        reference = load("flash_attn.ops.triton.layer_norm").rms_norm_ref
        return reference(x, weight, bias, residual, eps=eps, prenorm=prenorm)

    def ssd(x, dt, A, B, C, chunk_size, D, z, dt_bias, dt_softplus, initial_states, seq_idx, **unused):
        """This reference has no states or documents, and takes whole chunks."""
        assert initial_states is None and seq_idx is None
        reference = load("mamba_ssm.ops.triton.ssd_combined").ssd_chunk_scan_combined_ref
        return reference(x, dt, A, B, C, 4, D, z, dt_bias, dt_softplus), torch.zeros(())

    def delta(q, k, v, g, beta, scale, initial_state, output_final_state, **unused):
        q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
        reference = load("fla.ops.gated_delta_rule.naive").naive_recurrent_gated_delta_rule
        return reference(q, k, v, beta, g, scale, initial_state, output_final_state)

    def attention(q, k, v, softmax_scale, causal, window_size, alibi_slopes, **unused):
        """This reference has no scale, takes ALiBi as a bias, and has None for a window's −1."""
        keys, bias = torch.arange(k.shape[1]), None
        if alibi_slopes is not None:
            bias = -alibi_slopes[:, None, None] * (keys[-q.shape[1] :, None] - keys).abs()
        q = q if softmax_scale is None else q * softmax_scale * q.shape[3] ** 0.5
        reach = tuple(None if side == -1 else side for side in window_size)
        reference = load("flash_attn.utils.testing").attention_ref
        return reference(q, k, v, attn_bias=bias, causal=causal, window_size=reach)[0]

    bodies = {body.__name__: body for body in (scan, conv, norm, ssd, delta, attention)}
    return lambda op: install(op, bodies[op])


@pytest.fixture
def interpreter(monkeypatch):
    """Call it once the peer is imported. As when compiled, a loop's counter is then a tensor, which fla relies on."""
    tl, builder = triton_checks.tl, triton_checks.interpreter.interpreter_builder

    def counters(*bounds):
        return [tl.tensor(builder.get_int32(turn), tl.int32) for turn in builtins.range(*bounds)]

    def prepare():
        triton_checks.repair(monkeypatch)
        if module := sys.modules.get("fla.ops.common.chunk_delta_h"):
            monkeypatch.setitem(vars(module), "range", counters)

    return prepare


def call_of(op, form, length):
    """The op with its options, and its tensors."""
    peer = peers.describe(op)
    arguments = peer.arguments(selfcheck.Draw(torch.float32), 2, length, form)
    tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    return partial(peer.function, **{name: x for name, x in arguments.items() if name not in tensors}), tensors


def assert_like_ours(function, tensors, layout="contiguous"):
    assert_matches(partial(function, backend="peer"), partial(function, backend="reference"), tensors, layout)


def with_documents(tensors):
    """Resets on the first token, on adjacent ones and on padding, which holds NaN."""
    reset, mask = tensors["reset"], tensors["mask"]
    reset[0, 0], reset[1, 0], reset[:, 5:8], mask[:, 5:8], mask[:, 0] = True, False, True, True, True
    reset[1, -2], mask[1, -2:] = True, False
    for name in tensors.keys() & {"x", "delta", "B", "C", "q", "k", "v", "log_decay", "beta"}:
        tensors[name][~mask] = torch.nan
    return tensors


FORMS = {
    "scan": Form((16, 2, 4)), "conv": Form((16, 3)), "norm": Form((24,)), "ssd": Form((4, 16, 2, 16)),
    "delta": Form((1, 2, 16, 32)), "attention": Form((4, 2, 8)),
}  # fmt: skip


@pytest.mark.parametrize("layout", ["contiguous", "sliced", "transposed"])
@pytest.mark.parametrize("op", ["conv", "norm", "delta", "attention"])
def test_a_wrapper_on_the_packages_reference_gives_our_outputs_states_and_gradients(op, layout, by_references):
    by_references(op)
    assert_like_ours(*call_of(op, FORMS[op], 12), layout)


def test_calls_that_leave_out_what_is_optional(by_references):
    for op, left_out in (("conv", ("bias", "initial_state")), ("delta", ("initial_state",))):
        by_references(op)
        function, tensors = call_of(op, FORMS[op], 12)
        assert_like_ours(
            partial(function, activation=None) if op == "conv" else function, tensors | dict.fromkeys(left_out)
        )
    by_references("norm")
    assert_like_ours(rms_norm, call_of("norm", FORMS["norm"], 3)[1] | {"residual": None})


@torch.no_grad()
@pytest.mark.parametrize("left_out", [(), ("D", "z", "delta_bias")])
def test_the_scan_reads_a_prompt(left_out, by_references):
    by_references("scan")
    function, tensors = call_of("scan", FORMS["scan"], 12)
    tensors |= dict.fromkeys(left_out)
    torch.testing.assert_close(function(**tensors, backend="peer"), function(**tensors, backend="reference"))


def test_ssd_with_its_gate_limits_and_ratio(by_references):
    by_references("ssd")
    function, tensors = call_of("ssd", FORMS["ssd"], 12)
    tensors |= {"initial_state": None, "z": torch.randn_like(tensors["x"]), "delta_bias": torch.randn(4) + 2}
    assert_like_ours(lambda **x: function(**x, delta_limit=(0.05, 0.3), delta_ratio=0.5)[0], tensors)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("queries", "window", "alibi"), [(11, None, False), (11, 3, False), (4, 3, True), (4, 0, False)]
)
def test_flash_attn_gets_the_attention_layers_windows_slopes_and_cached_keys(
    queries, window, alibi, causal, by_references
):
    by_references("attention")
    q, k, v = torch.randn(2, queries, 4, 8), *torch.randn(2, 2, 11, 2, 8)
    options = {"causal": causal, "window": window, "slopes": alibi_slopes(4) if alibi else None, "scale": 0.7}

    def ours(**tensors):
        return attend(*(x.transpose(1, 2) for x in tensors.values()), **options).transpose(1, 2)

    def theirs(**tensors):
        return peers.by_peer("attention", "peer", *tensors.values(), *options.values())

    assert_matches(theirs, ours, {"q": q, "k": k, "v": v})


@pytest.mark.filterwarnings("ignore:.* encountered in")
@pytest.mark.parametrize("op", ["norm", "ssd", "delta"])
def test_the_packages_triton_kernels_give_our_results_with_states_resets_and_padding(
    op, install, interpreter, monkeypatch
):
    install(op), interpreter()
    monkeypatch.setattr(ssd_peer, "CHUNK", 64)
    form = Form((2, 16, 1, 16) if op == "ssd" else FORMS[op].widths, masked=True)
    function, tensors = call_of(op, form, 3 if op == "norm" else 70)
    assert_like_ours(function, tensors if op == "norm" else with_documents(tensors))


def test_nan_stays_in_its_document_and_a_reset_drops_any_state(by_references):
    by_references("delta")
    function, tensors = call_of("delta", FORMS["delta"], 12)
    tensors["reset"] = (torch.arange(12) == 6).expand(2, -1)
    clean = function(**tensors, backend="peer")
    tensors["v"][0, 3], tensors["log_decay"][1, 2], tensors["v"][1, 4] = torch.nan, -torch.inf, 1e30
    o, state = function(**tensors, backend="peer")
    assert torch.equal(o[:, 6:], clean[0][:, 6:]) and torch.equal(state, clean[1])
    assert o[0, 3:6].isnan().all() and o[0, :3].isfinite().all() and o[1].isfinite().all()


FLAGS = torch.ones(2, 12, dtype=torch.bool)


@pytest.mark.parametrize(
    ("op", "change"),
    [
        ("scan", {"initial_state": torch.zeros(2, 16, 4)}),
        ("scan", {"D": torch.ones(16, requires_grad=True)}),  # its last state would have no gradient
        ("scan", {"reset": FLAGS}),
        ("scan", {"mask": FLAGS}),
        ("scan", {"delta_ratio": 0.5}),
        ("conv", {"reset": FLAGS}),
        ("conv", {"mask": FLAGS}),
        ("conv", {"weight": torch.ones(16, 5), "initial_state": None}),
        ("conv", {"bias": torch.ones(16, dtype=torch.float64)}),
        ("norm", {"residual": torch.ones(2, 12, 24, dtype=torch.bfloat16)}),
        ("delta", {"q": torch.ones(2, 12, 1, 16, dtype=torch.bfloat16)}),  # beside k and v in float32
        ("ssd", {}),  # float32
    ],
)
def test_a_call_that_the_peer_cannot_serve_in_full_is_refused(op, change):
    function, tensors = call_of(op, FORMS[op], 12)
    with pytest.raises(BackendError, match="does not support this call in full"):
        function(**tensors | change, backend="peer")


@pytest.mark.parametrize("op", peers.OPS)
def test_the_calls_of_doctor_and_tune_have_the_forms_that_they_are_filed_under(op, monkeypatch):
    peer, found = peers.describe(op), []
    monkeypatch.setattr(
        peers, "obstacle", lambda op, device, dtype, form, tuned: found.append(form) or peers.Obstacle("seen")
    )
    for form in peer.forms:
        with pytest.raises(BackendError, match="seen"):
            peer.function(**peer.arguments(selfcheck.Draw(torch.bfloat16), 1, 8, form), backend="peer")
    assert found == list(peer.forms)


@pytest.mark.parametrize(
    ("op", "rival"),
    [("scan", "mamba-ssm"), ("conv", "causal-conv1d"), ("norm", "flash-attn"), ("ssd", "mamba-ssm"), ("delta", "fla")],
)
def test_the_benchmarks_time_the_same_work_through_the_wrappers(op, rival, by_references):
    by_references(op)
    case = BENCHMARKS[op].build(Setup(8, CPU, torch.float32, smoke=True))
    [theirs] = [as_work(entrant.prepare()) for entrant in case.rivals if entrant.name == rival]
    results = theirs.arrange(theirs.run()) if theirs.arrange else theirs.run()
    torch.testing.assert_close(results, as_work(case.ours.prepare()).run(), rtol=1e-4, atol=1e-4)
