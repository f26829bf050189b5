"""The contract, on every family and every registered mixer; and that it catches mixers which break it."""

import copy
import runpy

import pytest
import torch
from launch import ROOT
from torch import nn
from zoo import EVERY_KIND, tiny

from longzoo.models.contract import CHECKS, check_mixer, check_model, mixer_model
from longzoo.models.errors import ModelError
from longzoo.models.layers import Mixer, register_mixer
from longzoo.models.loading import families
from longzoo.models.registry import MIXERS

OURS = [name for name, build in MIXERS.all().items() if build.__module__.startswith("longzoo.") and name != "lfm2_conv"]
VARIANTS = [
    ("ramba", dict(segment_size=8, enable_gumbel_noise=True, offloading_to_cpu=True, enable_qk_norm=True)),
    ("mamba-nsa", dict(segment_size=8, enable_rope=True, inference_segment=7)),
    ("mamba", dict(rms_norm=False, d_conv=1, tie_embeddings=False)),
]
OPTIONS = [
    ("window", dict(size=5, head_dim=8, kv_heads=2, qk_norm="rms", gate=True)),
    ("window", dict(size=2, positions="alibi", bias=True)),
    ("attention", dict(head_dim=8, positions="none", qk_norm="layer")),
]


def test_every_family_is_here():
    ours = {name for name, family in families().items() if family.__module__.startswith("longzoo.")}
    assert {tiny(kind).family for kind in EVERY_KIND} == ours


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(("kind", "changes"), [*((kind, {}) for kind in EVERY_KIND), *VARIANTS])
def test_families(kind, changes, check):
    check_model(tiny(kind, **changes), check)


@pytest.mark.parametrize(("name", "options"), [*((name, {}) for name in OURS), *OPTIONS])
def test_mixers(name, options):
    check_mixer(name, **options)


@register_mixer("faulty")
class Faulty(Mixer):
    """A running average, with one fault at most."""

    def __init__(self, d_model, fault=None):
        super().__init__()
        self.fault, self.proj = fault, nn.Linear(d_model, d_model)
        self.unused = nn.Linear(1, 1) if fault == "unused" else None
        self.lost = nn.Parameter(torch.full((1,), torch.nan)) if fault == "unset" else None

    def zero_state(self, batch, device):
        shape = batch, self.proj.in_features
        return self.proj.weight.new_zeros(shape) if self.fault == "no device" else torch.zeros(shape, device=device)

    def forward(self, x, state, context):
        fault, (reset, mask) = self.fault, (context.reset, context.mask)
        h, ys = {"forgets": 0 * state, "detaches": state.detach()}.get(fault, state), []
        for t, u in enumerate(self.proj(x).unbind(1)):
            if t and t % 64 == 0:
                h = {"forgets between chunks": 0 * h, "detaches between chunks": h.detach()}.get(fault, h)
            if t == 512 and fault == "forgets late":
                h = 0 * h
            if reset is not None and fault != "no reset" and (t != 64 or fault != "no reset on an edge"):
                h = h * ~reset[:, t, None]
            new = 0.8 * h + u
            if mask is None or fault == "no mask" or (t >= 64 and fault == "no mask in later chunks"):
                h = new
            elif fault == "multiplies" or (fault == "multiplies at the end" and t == 44):
                h = h + mask[:, t, None] * (new - h)
            else:
                h = new.where(mask[:, t, None], h)
            ys.append(h if self.lost is None else h * self.lost)
        if fault == "in place" and not torch.is_grad_enabled():
            h = state.copy_(h)
        if fault == "loses a whole last chunk" and x.shape[1] % 128 == 0:
            h = ys[-2]
        y = torch.stack(ys, 1)
        if fault == "float32 into a matrix":
            return self.proj(y), h
        if fault == "counts in 16 bits":
            y = y * (torch.ones_like(x).cumsum(1) + 1000).sin()
        return y.to(x.dtype), h


def test_without_a_fault_it_passes():
    assert check_model(mixer_model("faulty")) == {"split_rows": "context_parallel is not set"}


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ("forgets", "pieces"),
        ("forgets", "generation"),
        ("detaches", "pieces"),
        ("in place", "state_is_a_value"),
        ("no reset", "resets"),
        ("no mask", "padding"),
        ("no device", "meta_build"),
        ("unset", "meta_build"),
        ("unused", "gradients"),
        ("forgets between chunks", "long_rows"),
        ("detaches between chunks", "long_rows"),
        ("forgets late", "long_rows"),
        ("loses a whole last chunk", "long_rows"),
        ("no reset on an edge", "resets"),
        ("no mask in later chunks", "padding"),
        ("multiplies", "nan_in_padding"),
        ("multiplies at the end", "nan_in_padding"),
        ("float32 into a matrix", "bfloat16"),
        ("counts in 16 bits", "bfloat16"),
    ],
)
def test_a_fault_fails_its_check(fault, check):
    with pytest.raises(AssertionError, match=f"^{check}: "):
        check_model(mixer_model("faulty", fault=fault), check)


def test_an_error_is_a_failure_that_names_the_mixers_line():
    with pytest.raises(AssertionError, match=r"^bfloat16: RuntimeError at test_contract.py:\d+: .*dtype"):
        check_model(mixer_model("faulty", fault="float32 into a matrix"), "bfloat16")


def test_an_unknown_check():
    with pytest.raises(ModelError, match="there is no check 'speed'; the checks are pieces, long_rows"):
        check_model(mixer_model("faulty"), "speed")


@register_mixer("faulty_split")
class FaultySplit(Faulty):
    """The running average over split rows, with one fault at most."""

    context_parallel = True

    def forward(self, x, state, context):
        fault, split = self.fault, context.split
        if split is None or fault == "ignores the split":
            return super().forward(x, state, context)
        if fault == "the first rank skips the exchange" and split.start == 0:
            return super().forward(x, state, context)
        if fault == "sends its whole segment":
            split.gather(x)
        added = super().forward(x, torch.zeros_like(state), context)[1]
        decay = torch.full_like(state, 0.8 ** x.shape[1])
        if fault == "ignores resets":
            split = copy.copy(split)
            split.reset = None
        start = torch.zeros_like(state) if fault == "starts from zero" else state
        entering, final = split.chain(start, decay, added.detach() if fault == "detaches the exchange" else added)
        y, own = super().forward(x, entering, context)
        if fault == "the first rank leaves the exchange unused" and split.start == 0:
            return super().forward(x, state, context)[0], final.detach()
        return y, own if fault == "returns its own state" else final


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("ignores the split", "do not give the logits"),
        ("ignores resets", "do not give the logits"),
        ("starts from zero", "do not give the logits"),
        ("returns its own state", "the whole row's state"),
        ("detaches the exchange", "do not give the gradients"),
        ("the first rank skips the exchange", "waits for an exchange that another rank never makes"),
        ("the first rank leaves the exchange unused", "waits for an exchange of gradients"),
        ("sends its whole segment", "one rank makes an exchange of .* while another"),
    ],
)
def test_a_false_claim_of_context_parallel(fault, complaint):
    with pytest.raises(AssertionError, match=f"^split_rows: .*{complaint}"):
        check_model(mixer_model("faulty_split", fault=fault), "split_rows")


def test_a_true_claim_of_context_parallel():
    runpy.run_path(ROOT / "examples/decay.py")
    for name in ("faulty_split", "leaky"):
        assert check_model(mixer_model(name), "split_rows") == {}
