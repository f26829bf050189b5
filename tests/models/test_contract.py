"""The contract, on every family and every registered mixer; and that it catches mixers which break it."""

import pytest
import torch
from torch import nn
from zoo import KINDS, tiny

from longzoo.models.contract import CHECKS, check_mixer, check_model, mixer_model
from longzoo.models.layers import Mixer, register_mixer
from longzoo.models.loading import families
from longzoo.models.registry import MIXERS

OURS = [name for name, build in MIXERS.all().items() if build.__module__.startswith("longzoo.")]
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
    assert {tiny(kind).family for kind in KINDS} == ours


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(("kind", "changes"), [*((kind, {}) for kind in KINDS), *VARIANTS])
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
        h, ys = {"forgets": 0 * state, "detaches": state.detach()}.get(self.fault, state), []
        for t in range(x.shape[1]):
            if context.reset is not None and self.fault != "no reset":
                h = h * ~context.reset[:, t, None]
            new = 0.8 * h + self.proj(x[:, t])
            h = new if context.mask is None or self.fault == "no mask" else new.where(context.mask[:, t, None], h)
            ys.append(h if self.lost is None else h * self.lost)
        if self.fault == "in place" and not torch.is_grad_enabled():
            h = state.copy_(h)
        return torch.stack(ys, 1), h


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
    ],
)
def test_a_fault_fails_its_check(fault, check):
    check_model(mixer_model("faulty"), check)
    with pytest.raises(AssertionError, match=f"^{check}: "):
        check_model(mixer_model("faulty", fault=fault), check)
