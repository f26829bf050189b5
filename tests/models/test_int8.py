"""Models with 8-bit weights, against float32 models that have the same rounded weights."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from zoo import EVERY_CAUSAL, saved, tiny

from longzoo import fit, load_model
from longzoo.models.decoding import Decoder
from longzoo.models.errors import ModelError
from longzoo.models.layers import Mixer, register_mixer, register_mlp
from longzoo.models.layers.int8 import Int8Layer, Int8Linear
from longzoo.models.loading import plan_model
from longzoo.tools.exporting.gguf_file import write_gguf
from longzoo.utils.inference import device_for

IDS = torch.randint(256, (3, 30), generator=torch.Generator().manual_seed(0))


def narrowed(wide, folder):
    """`wide` in 8 bits. `wide` itself gets the weights that those stand for."""
    wide.save_pretrained(folder)
    model = load_model(folder, dtype="int8")
    for name in int8_layers(model):
        weight, rounded = wide.get_submodule(name).weight.data, model.get_submodule(name).weight
        assert (rounded - weight).abs().max() <= weight.abs().max() / 230
        weight.copy_(rounded)
    return model


def int8_layers(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, Int8Layer)]


@torch.no_grad()
def assert_same_logits(model, wide):
    """In one call and by decoding. The kernel rounds its inputs to 16 bits, which is the only difference."""
    expected = wide(IDS).logits
    decoder = Decoder(model, model(IDS[:, :20]).state, 10)
    decoded = torch.stack([decoder(column).clone() for column in IDS[:, 20:].T], 1)
    for logits in (model(IDS).logits, decoded):
        assert (logits - expected[:, -logits.shape[1] :]).abs().max() < 1e-3 * expected.abs().max()
    return decoder


@pytest.fixture(scope="module")
def mamba(tmp_path_factory):
    return saved("mamba", tmp_path_factory.mktemp("mamba"))


@pytest.mark.parametrize("kind", EVERY_CAUSAL)
def test_every_family(kind, tmp_path):
    wide = tiny(kind, **({"moe_intermediate_size": 40} if kind in ("nemotron", "qwen3.5-moe") else {}))
    model = narrowed(wide, tmp_path)
    assert isinstance(model.get_output_embeddings(), Int8Linear)
    assert sum(x.numel() for x in model.parameters()) < sum(x.numel() for x in wide.parameters()) / 3
    decoder = assert_same_logits(model, wide)
    with torch.no_grad():
        wide_decoder = Decoder(wide, wide(IDS).state, 1)
        wide_decoder(IDS[:, 0])
    assert getattr(decoder._steps, "in_python", {}).keys() == getattr(wide_decoder._steps, "in_python", {}).keys()


def test_what_stays_wide_and_what_stays_tied(mamba):
    model = load_model(mamba, dtype=torch.int8)
    mixer = {name for name, _ in model.backbone.layers[0].mixer.named_parameters()}
    assert mixer == {"A_log", "D", "conv1d.weight", "conv1d.bias", "dt_proj.weight", "dt_proj.bias"}  # Δ's rank is 2
    assert {x.dtype for x in model.parameters()} == {torch.float32}
    assert model.lm_head.packed is model.get_input_embeddings().packed


class Own(Mixer):
    def __init__(self, d_model):
        super().__init__()
        self.mix, self.exact, self.read = (nn.Linear(d_model, d_model) for _ in range(3))
        self.exact.keeps_float32, self.again = ("weight",), self.mix

    def zero_state(self, batch, device):
        return torch.zeros(batch, self.mix.weight.shape[1], device=device)

    def forward(self, x, state, context):
        total = state[:, None] + self.again(self.mix(x)).cumsum(1)
        return F.linear(self.exact(total).tanh(), self.read.weight), total[:, -1]


class OwnMLP(nn.Module):
    def __init__(self, d_model, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(d_model, width), nn.GELU(), nn.Linear(width, d_model))

    def forward(self, x, context):
        return self.layers(x)


def test_a_users_own_layers(tmp_path):
    register_mixer("int8_own")(Own)
    register_mlp("int8_own")(OwnMLP)
    torch.manual_seed(0)
    wide = load_model("hybrid-tiny", layers=["int8_own"], mlp="int8_own", n_layer=2, d_model=40, mlp_width=50)
    model = narrowed(wide, tmp_path)
    assert int8_layers(model.backbone.layers[0]) == ["mixer.mix", "mixer.read", "mlp.layers.0", "mlp.layers.2"]
    assert not assert_same_logits(model, wide)._steps.in_python


def test_a_hook_is_called_in_decoding(mamba, tmp_path):
    wide = load_model(mamba)
    model = narrowed(wide, tmp_path)
    for each in (model, wide):
        each.backbone.layers[1].mixer.out_proj.register_forward_hook(lambda layer, inputs, y: -3 * y)
    assert list(assert_same_logits(model, wide)._steps.in_python) == [1]


def test_loading_holds_one_wide_matrix_at_a_time(mamba):
    plan, alive, most = plan_model(mamba), weakref.WeakValueDictionary(), []
    read = plan.weight

    def watched(name):
        weight = read(name)
        if name.endswith(("in_proj.weight", "out_proj.weight", "embeddings.weight")):
            alive[name] = weight.untyped_storage()
            most.append(len(alive))
        return weight

    plan.weight = watched
    model = plan.load(torch.int8)
    assert most == [1] * 5 and not alive and int8_layers(model)


def test_states_pass_between_the_widths(mamba, tmp_path):
    wide, model = load_model(mamba), load_model(mamba, "int8")
    for writer, reader in ((wide, model), (model, wide)):
        writer.save_state(state := writer(IDS).state, tmp_path / "state")
        torch.testing.assert_close(reader.load_state(tmp_path / "state"), state)
    with pytest.raises(ModelError, match="the weights differ"):
        load_model("mamba-130m", "int8", d_model=32, n_layer=2, vocab_size=257).load_state(tmp_path / "state")


def test_training_and_saving_are_refused(mamba, tmp_path):
    model = load_model(mamba, "int8")
    for options in ({}, {"lora_rank": 2}):
        with pytest.raises(ValueError, match="loaded as int8 is for inference, and cannot be trained"):
            fit(model, output_dir=tmp_path / "run", **options)
    with pytest.raises(RuntimeError, match="int8 weights are for inference"):
        model(IDS, targets=IDS).loss.backward()
    exports = lambda _: model.to_state_spaces(), lambda file: write_gguf(file, model, None, "q8_0")
    for save in (model.save_pretrained, *exports):
        with pytest.raises(ModelError, match="cannot be saved or exported"):
            save(tmp_path / "saved")
    assert not list(tmp_path.iterdir())


def test_a_gpu_is_refused_and_is_not_the_default(mamba, monkeypatch):
    with pytest.raises(ModelError, match="on a CPU only, not on cuda"):
        load_model(mamba, "int8", "cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert [device_for(dtype, None).type for dtype in (torch.int8, torch.float32)] == ["cpu", "cuda"]


def test_a_broken_weight_is_named(tmp_path):
    wide = tiny("mamba")
    wide.backbone.layers[1].mixer.in_proj.weight.data[3, 3] = torch.nan
    wide.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"layers\.1\.mixer\.in_proj\.weight cannot be loaded as int8"):
        load_model(tmp_path, "int8")
