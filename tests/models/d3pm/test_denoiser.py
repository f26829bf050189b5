import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from longzoo import load_model
from longzoo.models.d3pm import D3PM, D3PMConfig, Template, denoise
from longzoo.models.errors import ModelError
from longzoo.models.generation import generate, row_generators
from longzoo.models.loading import plan_model

CHAINS = ["uniform", "absorbing"]


def tiny(**changes):
    torch.manual_seed(0)
    model = D3PM(D3PMConfig(**{"dim": 32, "n_layers": 2, "n_heads": 2, "multiple_of": 8, **changes})).eval()
    torch.nn.init.normal_(model.final_layer.linear.weight, std=0.3)
    return model


@pytest.mark.parametrize("name", ["", "pytorch_model.bin"])
def test_logits_match_the_original(shared, name):
    expected = load_file(shared / "reference/d3pm/expected.safetensors")
    logits = load_model(shared / "reference/d3pm" / name)(expected["input_ids"], t=expected["t"]).logits
    assert (logits - expected["logits"]).abs().max() < 1e-4


@pytest.mark.parametrize("gating", [False, True])
def test_random_weights_under_the_originals_names_follow_the_equations(tmp_path, gating):
    torch.manual_seed(0)
    w, d, heads, ids, t = (
        {"embedder.weight": torch.randn(11, 64)},
        64,
        16,
        torch.randint(11, (2, 7)),
        torch.tensor([3, 900]),
    )

    def linear(name, x, outputs, bias=True):
        w[f"{name}.weight"] = torch.randn(outputs, x.shape[-1]) / x.shape[-1] ** 0.5
        return x @ w[f"{name}.weight"].T + (w.setdefault(f"{name}.bias", torch.randn(outputs) / 4) if bias else 0)

    def norm(name, x):
        w[f"{name}.weight"], w[f"{name}.bias"] = 1 + torch.randn(d) / 4, torch.randn(d) / 4
        return F.layer_norm(x, (d,), w[f"{name}.weight"], w[f"{name}.bias"])

    def turned(x):
        angles = torch.arange(7)[:, None, None] * 10_000 ** -(torch.arange(2) / 2)
        return torch.view_as_real(torch.view_as_complex(x.view(2, 7, heads, 2, 2)) * torch.exp(1j * angles)).flatten(3)

    angles = t[:, None, None] * 10_000 ** -(torch.arange(128) / 128)
    time = linear("t_embedder.mlp.0", torch.cat((angles.cos(), angles.sin()), -1), d)
    time, h = F.silu(linear("t_embedder.mlp.2", F.silu(time), d)), w["embedder.weight"][ids]
    for at in ("layers.0", "layers.1"):
        a1, b1, g1, a2, b2, g2 = linear(f"{at}.adaLN_modulation.1", time, 6 * d).chunk(6, -1)
        u = norm(f"{at}.attention_norm", h) * (1 + b1) + a1
        q, k, v = (linear(f"{at}.attention.w{part}", u, d, False) for part in "qkv")
        q, k = turned(norm(f"{at}.attention.q_norm", q)), turned(norm(f"{at}.attention.k_norm", k))
        shares = (torch.einsum("bihd,bjhd->bhij", q, k) / 2).softmax(-1)
        mixed = torch.einsum("bhij,bjhd->bihd", shares, v.view(2, 7, heads, 4)).flatten(2)
        h = h + g1 * linear(f"{at}.attention.wo", mixed, d, False)
        u = norm(f"{at}.ffn_norm", h) * (1 + b2) + a2
        inner = F.silu(linear(f"{at}.feed_forward.w1", u, 256, False)) * linear(f"{at}.feed_forward.w3", u, 256, False)
        h = h + g2 * linear(f"{at}.feed_forward.w2", inner, d, False)
    a, b = linear("final_layer.adaLN_modulation.1", time, 2 * d).chunk(2, -1)
    z = linear("final_layer.linear", F.layer_norm(h, (d,), eps=1e-6) * (1 + b) + a, 11 * (1 + gating))
    expected = z[..., :11] + F.one_hot(ids, 11) * ((1 + z[..., 11:]).abs() if gating else 1)

    torch.save({f"x0_model.{name}": weight for name, weight in w.items()}, tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(load_model(tmp_path)(ids, t=t).logits, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("preset", "count"), [("d3pm-87m", 87_383_296), ("d3pm-31m", 31_109_376)])
def test_parameter_counts(preset, count):
    assert sum(weight.numel() for weight in plan_model(preset).model.parameters()) == count


@pytest.mark.parametrize("changes", [{"learn_gating": True}, {"ffn_dim_multiplier": 0.5}, {"ffn_dim_multiplier": 1.3}])
def test_bare_state_dict_with_transition_tables_loads(tmp_path, changes):
    model = tiny(n_heads=16, **changes)
    weights = {"q_mats": torch.ones(2, 3, 3), "q_one_step_transposed": torch.ones(2, 3, 3)}
    for name, weight in model.state_dict().items():
        weights["x0_model." + name.replace("gate_proj", "w1").replace("down_proj", "w2").replace("up_proj", "w3")] = (
            weight
        )
    torch.save(weights, tmp_path / "pytorch_model.bin")
    ids = torch.randint(256, (2, 9))
    assert torch.equal(load_model(tmp_path)(ids, t=7).logits, model(ids, t=7).logits)


def test_saved_folder_keeps_the_process(tmp_path):
    model = tiny(chain="absorbing", schedule="cosine", timesteps=50)
    model.save_pretrained(tmp_path)
    loaded, ids = load_model(tmp_path), torch.randint(257, (2, 9))
    assert loaded.process == model.process
    assert torch.equal(loaded(ids, t=7).logits, model(ids, t=7).logits)


def test_a_fresh_model_only_raises_the_noisy_symbol_and_never_the_mask():
    model = D3PM(D3PMConfig(N=4, dim=8, n_heads=2, n_layers=1, chain="absorbing", learn_gating=True))
    ids = torch.tensor([[2, 4, 3]])
    assert model(ids, t=5).logits.tolist() == [[[0, 0, 1, 0], [0, 0, 0, 0], [0, 0, 0, 1]]]
    model.final_layer.linear.bias.data[4:] = torch.tensor([9, 9, -3, 0.5])
    assert model(ids, t=5).logits.tolist() == [[[0, 0, 2, 0], [0, 0, 0, 0], [0, 0, 0, 1.5]]]


def test_padding_is_out_of_attention_and_loss():
    model, ids, t = tiny(), torch.randint(256, (3, 12)), torch.tensor([3, 500, 1000])
    spans = [slice(0, 12), slice(0, 5), slice(4, 12)]
    mask = torch.zeros(3, 12, dtype=torch.bool)
    for row, span in enumerate(spans):
        mask[row, span] = True
    logits, loss = model(ids, t=t, mask=mask).logits, 0
    for row, span in enumerate(spans):
        alone = model(ids[None, row, span], t=t[row]).logits[0]
        torch.testing.assert_close(logits[row, span], alone, rtol=0, atol=1e-5)
        loss += torch.nn.functional.cross_entropy(alone, ids[row, span], reduction="sum")
    output = model(ids, t=t, mask=mask, targets=ids)
    assert output.count == 25
    torch.testing.assert_close(output.loss_sum, loss)


def test_lengths_past_the_originals_rotary_table_work():
    with torch.no_grad():
        assert tiny(n_layers=1)(torch.randint(256, (1, 4100)), t=1).logits.isfinite().all()


@pytest.mark.parametrize("chain", CHAINS)
def test_infilling_keeps_the_known_text_and_ignores_other_rows(chain):
    model, template = tiny(chain=chain), Template(b"abc", 6, b"yz")
    frames = list(denoise(model, [template, Template(b"", 20)], row_generators(3, 2), steps=5))
    assert [t for t, _ in frames] == [1000, 800, 600, 400, 200, 0]
    filled, free = map(bytes, frames[-1][1])
    assert (filled[:3], filled[9:], len(free)) == (b"abc", b"yz", 20)
    assert [rows[:1] for _, rows in frames] == [rows for _, rows in denoise(model, [template], row_generators(3, 1), 5)]


@pytest.mark.parametrize("chain", CHAINS)
def test_generate_obeys_seed_and_banned_ids(chain):
    model, options = tiny(chain=chain), {"steps": 4, "banned_ids": range(100, 256)}
    first, again, other = (generate(model, [b"ab", []], 30, seed=seed, **options) for seed in (1, 1, 2))
    assert first == again != other
    assert [len(row) for row in first] == [30, 30] and max(map(max, first)) < 100


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ids: tiny()(ids), "needs the time step"),
        (lambda ids: tiny()(ids, t=1001), "from 0 to 1000"),
        (lambda ids: tiny()(ids, t=torch.ones(3)), "one per row"),
        (lambda ids: tiny()(ids + 256, t=1), "outside the model's vocabulary"),
        (lambda ids: tiny(n_heads=5), "5 heads"),
        (lambda ids: tiny(chain="gaussian"), "uniform or absorbing"),
        (lambda ids: generate(tiny(), [[300]]), "outside the model's 256"),
        (lambda ids: generate(tiny(), [[]], 10**6), "past the diffusion sampler's"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ModelError, match=message):
        call(torch.zeros(2, 4, dtype=torch.int64))
