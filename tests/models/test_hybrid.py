"""Hybrids, and the names of mixers and families."""

import pytest
import torch
from torch import nn
from zoo import tiny

from longzoo import load_model
from longzoo.models.errors import ModelError
from longzoo.models.layers import Mixer, register_mixer
from longzoo.models.llama import Llama
from longzoo.models.loading import plan_model
from longzoo.models.registry import MIXERS

IDS = torch.randint(256, (2, 30), generator=torch.Generator().manual_seed(0))


@register_mixer("unusual")
class Unusual(Mixer):
    def __init__(self, d_model, loose=False):
        super().__init__()
        self.proj = nn.Linear(d_model, d_model)
        nn.init.constant_(self.proj.bias, -3.0)
        self.twin = nn.Parameter(self.proj.weight.detach().clone(), requires_grad=False)
        self.register_buffer("order", torch.randperm(d_model))
        self.loose = torch.ones(1) if loose else None

    def zero_state(self, batch, device):
        return torch.zeros(batch, 0, 1, device=device)

    def forward(self, x, state, context):
        return self.proj(x)[..., self.order], torch.cat((state, x[..., :1]), 1)


def test_layers_repeat_to_fill_the_depth():
    model = load_model("hybrid-tiny", layers=("mamba2", "mamba", "window"), n_layer=5, mlp_width=0)
    assert [type(mixer).__name__ for mixer in model.backbone.mixers()] == [
        *("Mamba2Mixer", "MambaMixer", "Attention", "Mamba2Mixer", "MambaMixer")
    ]
    assert model.fixed_state and not any("mlp" in name for name, _ in model.named_parameters())
    assert not load_model("hybrid-tiny", layers=("mamba", "attention")).fixed_state


@pytest.mark.parametrize("d_model", [32, 96, 160])
def test_the_defaults_work_at_any_multiple_of_32(d_model):
    model = load_model("hybrid-tiny", layers=("mamba", "mamba2", "attention", "window"), d_model=d_model)
    assert model(IDS).logits.isfinite().all()


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mamba", {"layers": ["mamba"], "mlp_width": 0}),
        ("mamba2", {"layers": ["mamba2"], "mlp_width": 0, "mixers": {"mamba2": {"d_state": 8, "head_dim": 16}}}),
        (
            "llama",
            {"layers": ["attention"], "d_model": 64, "mlp_width": 160, "norm_epsilon": 1e-6, "tie_embeddings": False},
        ),
        (
            "llama",
            {"layers": ["window"], "d_model": 64, "mlp_width": 160, "norm_epsilon": 1e-6, "tie_embeddings": False},
        ),
    ],
)
def test_a_hybrid_of_one_mixer_is_that_family(kind, changes):
    family = tiny(kind)
    hybrid = load_model("hybrid-tiny", **{"d_model": 32, "n_layer": 2, "vocab_size": family.vocab_size} | changes)
    hybrid.load_state_dict(family.state_dict())
    torch.testing.assert_close(hybrid(IDS).logits, family(IDS).logits, rtol=1e-4, atol=1e-4)


def test_a_window_sees_its_size_in_tokens():
    model, other = tiny("hybrid-window", layers=["window"], n_layer=1), IDS.clone()
    other[:, 10] += 1
    changed = (model(IDS).logits != model(other).logits).any(-1)[0]
    assert changed.nonzero().flatten().tolist() == list(range(10, 18))


def test_a_mixer_keeps_its_constructors_weights_and_buffers(tmp_path):
    model = load_model("hybrid-tiny", layers=["unusual"], n_layer=2)
    first, second = model.backbone.mixers()
    assert 0.95 < first.proj.weight.abs().max() * 128**0.5 <= 1 and (first.proj.bias == -3).all()
    assert torch.equal(first.twin, first.proj.weight) and not first.twin.requires_grad
    assert sorted(first.order.tolist()) == list(range(128)) and not torch.equal(first.order, second.order)
    model.save_pretrained(tmp_path)
    assert torch.equal(load_model(tmp_path)(IDS).logits, model(IDS).logits)
    assert not model.fixed_state and model(IDS, model(IDS).state).state[0].shape == (2, 60, 1)
    assert model.flops_per_token(8) == 6 * 128 * (2 * (2 * 128 + 3 * 256) + 257)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers": ["mamab"]}, "no mixer 'mamab' among .*mamba2.*--import"),
        ({"layers": []}, "at least one"),
        ({"layers": 3}, "'layers' must be tuple"),
        ({"mixers": {"windows": {}}}, "no mixer 'windows'"),
        ({"mixers": {"window": {"sise": 4}}}, "unknown config key 'sise'"),
        ({"mixers": {"window": {"size": 0}}}, "size must be positive"),
        ({"mixers": {"window": {"size": "8"}}}, "'size' must be int"),
        ({"mixers": {"window": 8}}, "keyword arguments"),
        ({"mixers": {"mamba2": {"width": 4}}}, "unknown config key 'width'"),
        ({"layers": ["mamba"], "mixers": {"mamba": {"width": 4}}}, "unexpected keyword argument 'width'"),
        ({"d_model": 40}, "do not fill a width"),
        ({"layers": ["unusual"], "mixers": {"unusual": {"loose": True}}}, "use register_buffer"),
    ],
)
def test_a_bad_config_is_named(changes, message):
    with pytest.raises(ModelError, match=message):
        plan_model("hybrid-tiny", **changes)


def test_a_user_may_keep_the_name_of_a_mixer_that_they_copied(monkeypatch):
    monkeypatch.setattr(MIXERS, "_items", MIXERS.all())
    mine = register_mixer("gla")(type("Mine", (MIXERS.all()["gla"],), {"__module__": "mine"}))
    assert type(load_model("hybrid-tiny", layers=["gla"]).blocks()[0].mixer) is mine


def test_a_known_name_is_not_taken_over():
    with pytest.raises(ModelError, match=r"the family 'llama' is already longzoo\.models\.llama\.Llama"):
        type("Llama", (Llama,), {"family": "llama", "__module__": "mine"})
    for name in ("window", "unusual"):
        with pytest.raises(ModelError, match=f"the mixer '{name}' is already"):
            register_mixer(name)(type("Other", (Mixer,), {"__module__": "mine"}))
    assert type(load_model("llama-tiny")) is Llama


def test_load_model_never_leaves_out_the_weights():
    with pytest.raises(ModelError, match="always reads the weights"):
        load_model("llama-tiny", weights=False)


@pytest.mark.parametrize("kind", ["llama", "ramba", "mamba-nsa", "megabyte", "d3pm"])
def test_a_state_dict_loads_under_stored_names_and_its_own(kind, tmp_path):
    model, blank = tiny(kind), tiny(kind)
    for weight in blank.parameters():
        weight.data.zero_()
    blank.load_state_dict({model.stored_name(name): weight for name, weight in model.state_dict().items()})
    blank.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(blank.state_dict(), tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(load_model(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)
