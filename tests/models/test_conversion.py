"""Replacing the mixers of a trained model."""

import pytest
import torch
from zoo import saved, tiny

from longzoo import load_model
from longzoo.models.errors import ModelError
from longzoo.models.layers import Context, Mixer, register_mixer
from longzoo.models.loading import plan_model
from longzoo.models.teacher import Teacher

IDS = torch.randint(256, (2, 40), generator=torch.Generator().manual_seed(0))
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


@register_mixer("test_heir")
class Heir(Mixer):
    def __init__(self, d_model, head_dim=1):
        super().__init__()
        self.head_dim, self.value, self.other = head_dim, *(torch.nn.Linear(d_model, d_model, False) for _ in "ab")

    def zero_state(self, batch, device):
        return ()

    def forward(self, x, state, context):
        return self.other(self.value(x)), state

    def start_from(self, attention):
        self.value.weight.copy_(attention.matrices(len(self.value.weight) // self.head_dim, 1, self.head_dim)[2])


@register_mixer("test_offset")
class Offset(Heir):
    def forward(self, x, state, context):
        return self.other(self.value(x)) + x, state


def assert_same_logits(model, folder):
    torch.testing.assert_close(model(IDS).logits, load_model(folder)(IDS).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "changes", "layers"),
    [
        ("llama", {"num_key_value_heads": 1, "rope_scaling": YARN, "attention_bias": True, "mlp_bias": True}, "{}"),
        ("qwen3", {}, "{}"),
        ("qwen3.5", {}, "gated_delta,{}"),
        ("olmo", {}, "gated_delta,{}"),
        ("falcon", {"key_multiplier": 0.5, "attention_out_multiplier": 2}, "mamba2+{}"),
        ("nemotron", {}, "mamba2,none,{},none"),
        ("hybrid", {"layers": ["mamba", "attention"], "mixers": {"attention": {"head_dim": 8}}}, "mamba,{}"),
    ],
)
@torch.no_grad()
def test_attention_or_a_window_that_holds_the_row_gives_the_teachers_logits(kind, changes, layers, tmp_path):
    folder = saved(kind, tmp_path / "teacher", **changes)
    for mixer in ("attention", "window", "window+kda", "attention+test_heir"):
        student = load_model(folder, layers=layers.format(mixer))
        assert_same_logits(student, folder)
        assert student.fixed_state == mixer.startswith("window")
    student.save_pretrained(tmp_path / "student")
    assert_same_logits(load_model(tmp_path / "student"), folder)


def test_a_mixer_beside_a_window_is_silenced_by_its_last_layer_or_else_by_its_gain(tmp_path):
    plan = plan_model(folder := saved("llama", tmp_path), layers="window+test_heir,window+test_offset")
    assert_same_logits(student := plan.load(), folder)
    student(IDS, targets=IDS).loss.backward()
    first, second = (block.mixer for block in student.blocks())
    assert (first.test_heir_gain == 1).all() and not first.test_heir.other.weight.any()
    assert first.test_heir.value.weight.any() and first.test_heir.other.weight.grad.any()
    assert plan.origins()["backbone.layers.0.mixer.test_heir.other.weight"] == "fresh"
    assert not second.test_offset_gain.any() and second.test_offset_gain.grad.any()


def test_a_converted_window_has_sinks_unless_told_otherwise(tmp_path):
    folder = saved("llama", tmp_path)
    for given, sinks in (({"size": 8}, 4), ({"size": 8, "sinks": 0}, 0)):
        config = load_model(folder, layers="window", mixers={"window": given}).blocks()[0].mixer.config
        assert (config.window, config.sinks) == (8, sinks)


def test_origins_and_a_users_start_from(tmp_path):
    plan = plan_model(folder := saved("llama", tmp_path, num_key_value_heads=1), layers="attention,test_heir")
    student, teacher = plan.load(), load_model(folder)
    assert {name: origin for name, origin in plan.origins().items() if origin != "kept"} == {
        "backbone.layers.1.mixer.value.weight": "inherited",
        "backbone.layers.1.mixer.other.weight": "fresh",
    }
    assert "inherited: 4,096 (test_heir.value)" in plan.describe()
    shared = teacher.blocks()[1].mixer.v_proj.weight  # one head's, which both heads read
    torch.testing.assert_close(student.blocks()[1].mixer.value.weight, shared.repeat(2, 1))


@pytest.mark.parametrize(
    "name", ["gated_delta", "gla", "kda", "mlstm", "delta_product", "rwkv7", "ttt_linear", "mamba2"]
)
def test_our_linear_mixers_inherit_the_projections(name, tmp_path):
    plan = plan_model(folder := saved("llama", tmp_path), layers=name)
    mixer, attention = plan.load().blocks()[0].mixer, load_model(folder).blocks()[0].mixer
    torch.testing.assert_close(mixer.out_proj.weight[:, :64], attention.o_proj.weight)
    rows = torch.cat([x for x in mixer.parameters() if x.dim() == 2 and x.shape[1] == 64])
    assert torch.cdist(attention.v_proj.weight, rows, compute_mode="donot_use_mm_for_euclid_dist").amin(1).max() < 1e-6


def test_the_matrices_give_attentions_own_projections():
    attention, x = tiny("qwen3.5").blocks()[1].mixer, torch.randn(1, 1, 32)
    _, _, v, out = attention.matrices(4, 32, 32)
    gate = attention.q_proj(x).view(4, 2, 32)[:, 1].flatten().sigmoid()  # one token attends to itself alone
    torch.testing.assert_close(out @ (v @ x[0, 0] * gate), attention(x, None, Context(fresh=True))[0][0, 0])


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("mamba", {"layers": "window"}, "a mamba model cannot be converted"),
        ("llama", {"layers": "window", "mixers": {"window": {"head_dim": 8}}}, "cannot take over the trained q_proj"),
        ("llama", {"layers": "window", "mlp_width": 8}, "is trained with shape"),
        ("llama", {"layers": "window", "n_layer": 3}, "do not fit the config"),
        ("llama", {"layers": "window", "mixer": {}}, "unknown config key 'mixer'"),
    ],
)
def test_what_cannot_be_converted_is_refused(kind, changes, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        load_model(saved(kind, tmp_path), **changes)


def test_a_teacher_reads_a_long_row_within_the_context_that_it_was_trained_for():
    model = tiny("llama", max_position_embeddings=16)
    hidden, _ = Teacher(model).read(IDS)
    for start, first, stop in ((0, 0, 16), (8, 16, 24), (24, 32, 40)):
        torch.testing.assert_close(
            model.lm_head(hidden[:, first:stop]), model(IDS[:, start:stop]).logits[:, first - start :]
        )
