"""`swa_hsa`, grafts and the original's LoRA types."""

import pytest
import torch
from corpora import PROSE
from launch import make_recipe
from zoo import saved, tiny

import longzoo
from longzoo.models.layers import Context
from longzoo.models.lora import linear_layers
from longzoo.models.ramba.graft import is_retrieval
from longzoo.train.ramba_passkey import RambaPasskey

IDS = torch.randint(200, (2, 70), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("adds", [False, True])
@torch.no_grad()
def test_swa_hsa_is_its_equations(adds):
    model, seen = tiny("swa-hsa", reset_hsa_residual=adds, num_upper_layers=2, num_upper_groups=2), {}
    kinds = [type(mixer).__name__ for mixer in model.backbone.mixers()]
    assert kinds == ["Attention", "Chunking", *["Selection", "HSA", "Attention"] * 2]
    block = model.blocks()[3]
    block.mixer.register_forward_hook(lambda _, __, output: seen.update(hsa=output[0]))
    x, after = (layer.hidden for layer in longzoo.trace(model, IDS)[:2])
    assert seen["hsa"].abs().max() > 0.1
    torch.testing.assert_close(after, x + adds * seen["hsa"] + block.mlp(block.mlp_norm(x + seen["hsa"])))
    window, h = model.blocks()[0].mixer, torch.randn(1, 20, x.shape[2])
    moved = (
        window(h, None, Context(fresh=True))[0]
        != window(h.index_fill(1, torch.tensor(0), 0), None, Context(fresh=True))[0]
    )
    assert moved.any(2).sum() == model.config.sliding_window + 1


@pytest.mark.parametrize("trainable", ["all", "lora", "hsa"])
def test_a_graft_starts_as_its_mamba2_and_trains_what_it_is_told(trainable, tmp_path):
    trunk = longzoo.load_model(folder := saved("mamba2", tmp_path / "trunk", num_hidden_layers=3))
    flags = ["--preset", "demo", "--graft", folder, "--trainable", trainable]
    start = make_recipe(RambaPasskey, flags).plan.build()
    torch.testing.assert_close(start(IDS).logits[..., :257], trunk(IDS).logits[..., :257], rtol=1e-4, atol=1e-4)
    (data := tmp_path / "a.txt").write_text(PROSE)
    run = longzoo.fit(
        data=data, script="ramba-passkey", preset="demo", graft=folder, trainable=trainable, task="lm", primer_steps=0,
        seq_length=64, global_batch_size=2, max_steps=3, warmup_steps=0, eval_tokens=64, output_dir=tmp_path / "run",
    )  # fmt: skip
    inherited = {name: x for name, x in run.model.named_parameters() if not is_retrieval(run.model, name)}
    changed = {name.split(".")[-2] for name, x in inherited.items() if not torch.equal(x, start.get_parameter(name))}
    expected = {"all": {name.split(".")[-2] for name in inherited}, "lora": {"in_proj", "out_proj"}, "hsa": set()}
    assert changed == expected[trainable]
    assert all(x.any() for name, x in run.model.named_parameters() if name.endswith("mixer.o_proj.weight"))


@pytest.mark.parametrize(
    ("kind", "family"), [("ramba2_peft", "mamba2"), ("mamba_peft", "mamba2"), ("ramba_peft", "ramba")]
)
def test_the_lora_types(kind, family):
    model = make_recipe(RambaPasskey, ["--model-type", kind]).plan.model
    layers = {name.rpartition(".")[2]: x for name, x in linear_layers(model).items() if hasattr(x, "lora_A")}
    found = {name: (len(layer.lora_A), layer.lora_scale) for name, layer in layers.items()}
    assert (model.family, found) == (family, {"in_proj": (128, 16 / 128**0.5), "out_proj": (96, 16 / 96**0.5)})
    assert all("lora_" in name for name, x in model.named_parameters() if x.requires_grad)
