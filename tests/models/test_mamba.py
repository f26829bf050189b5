import dataclasses
import json
import math

import pytest
import torch
import torch.nn.functional as F
from op_checks import assert_near
from safetensors.torch import load_file

from longzoo import load_model
from longzoo.models.errors import ModelError
from longzoo.models.layers import Context
from longzoo.models.loading import plan_model
from longzoo.models.mamba import Mamba, MambaConfig

UNUSUAL = {"d_state": 5, "d_conv": 3, "expand": 3, "dt_rank": 4, "bias": True, "conv_bias": False}
UNUSUAL |= {"tie_embeddings": False, "residual_in_fp32": False}
VARIANTS = [{}, UNUSUAL, {"rms_norm": False}, {"d_conv": 1, "d_state": 19}]


def make(**changes):
    """A model whose every parameter matters to its logits."""
    torch.manual_seed(0)
    model = Mamba(MambaConfig(**{"d_model": 21, "n_layer": 2, "vocab_size": 61, "dt_max": 1.0} | changes))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
    return model.eval()


def tokens(batch=2, length=40):
    return torch.randint(61, (batch, length), generator=torch.Generator().manual_seed(1))


def assert_same_state(actual, expected, rows=slice(None)):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours.conv[rows], theirs.conv)
        assert_near(ours.ssm[rows], theirs.ssm)


def write_state_spaces(folder, config, weights):
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(weights, folder / "pytorch_model.bin")


@pytest.fixture(params=["cpu", "reference"])
def backend(request, monkeypatch):
    monkeypatch.setenv("LONGZOO_BACKEND", request.param)


@pytest.mark.parametrize(("ratio", "key"), [(1, "logits"), (0.5, "logits_delta_ratio_0.5")])
def test_matches_the_original(shared, backend, ratio, key):
    folder = shared / "reference" / "mamba"
    expected = load_file(folder / "expected.safetensors")
    logits = load_model(folder, delta_ratio=ratio)(expected["input_ids"]).logits
    torch.testing.assert_close(logits, expected[key], atol=1e-4, rtol=0)


@pytest.mark.parametrize("changes", [{}, UNUSUAL])
def test_transformers_agrees_and_each_loads_the_other(tmp_path, changes):
    from transformers import AutoModelForCausalLM

    ours, ids, targets = make(**changes), tokens(), tokens().flip(1)
    ours.save_pretrained(tmp_path / "ours")
    theirs, report = AutoModelForCausalLM.from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values())
    logits = theirs(ids).logits
    assert_near(ours(ids).logits, logits)

    output, loss = ours(ids, targets=targets), F.cross_entropy(logits.mT, targets, reduction="sum")
    assert_near(output.loss_sum, loss)
    assert output.logits is None and output.count == 80
    (output.loss_sum + loss).backward()
    for name, weight in ours.named_parameters():
        assert_near(weight.grad, theirs.get_parameter(name).grad, name)

    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="10KB")
    assert torch.equal(load_model(tmp_path / "theirs")(ids).logits, ours(ids).logits)


def test_loads_a_model_that_transformers_made(tmp_path):
    import transformers

    config = transformers.MambaConfig(vocab_size=61, hidden_size=16, num_hidden_layers=2, layer_norm_epsilon=0.01)
    config.update({"d_model": 16, "n_layer": 2, "d_inner": 160, "ssm_cfg": {}, "pad_vocab_size_multiple": 8})
    theirs = transformers.MambaForCausalLM(config).eval()
    theirs.save_pretrained(tmp_path)
    assert_near(load_model(tmp_path)(tokens()).logits, theirs(tokens()).logits)


def test_delta_ratio_follows_the_equations():
    """LongMamba multiplies the step size after the softplus, and nothing else."""
    mixer, x = make(delta_ratio=0.5).backbone.layers[0].mixer, torch.randn(2, 9, 21)
    u, z = mixer.in_proj(x).chunk(2, -1)
    u = F.silu(F.conv1d(F.pad(u.mT, (3, 0)), mixer.conv1d.weight, mixer.conv1d.bias, groups=42)).mT
    low_rank, B, C = mixer.x_proj(u).split([2, 16, 16], -1)
    step, h, ys = 0.5 * F.softplus(mixer.dt_proj(low_rank))[..., None], 0, []
    for t in range(9):
        h = (-step[:, t] * mixer.A_log.exp()).exp() * h + step[:, t] * u[:, t, :, None] * B[:, t, None]
        ys.append((h * C[:, t, None]).sum(-1) + mixer.D * u[:, t])
    assert_near(mixer(x, None, Context(fresh=True))[0], mixer.out_proj(torch.stack(ys, 1) * F.silu(z)))


def test_transformers_refuses_the_layer_norm_variant(tmp_path):
    from transformers import AutoModelForCausalLM

    make(rms_norm=False).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="mamba_layer_norm"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_layer_norm_variant_follows_the_equations():
    model, ids = make(rms_norm=False), tokens()
    stream = model.backbone.embeddings(ids)
    for block in model.blocks():
        stream = (
            stream + block.mixer(F.layer_norm(stream, (21,), *block.norm.parameters()), None, Context(fresh=True))[0]
        )
    hidden = F.layer_norm(stream, (21,), *model.backbone.norm_f.parameters())
    assert_near(model(ids).logits, hidden @ model.backbone.embeddings.weight.T)


@pytest.mark.parametrize("changes", VARIANTS)
def test_both_formats_round_trip(tmp_path, changes):
    model, ids = make(delta_ratio=0.3, **changes), tokens()
    model.save_pretrained(tmp_path / "saved")
    loaded = load_model(tmp_path / "saved")
    assert loaded.config == dataclasses.replace(model.config, dt_rank=model.config.rank)
    assert torch.equal(loaded(ids).logits, model(ids).logits)

    config, weights = model.to_state_spaces()
    assert {"backbone.embedding.weight", "lm_head.weight"} <= weights.keys() and "delta_ratio" not in config
    write_state_spaces(tmp_path, config, weights)
    assert_near(load_model(tmp_path)(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"d_intermediate": 64}, "d_intermediate is 64"),
        ({"attn_layer_idx": [1]}, "attention layers"),
        ({"ssm_cfg": {"d_stat": 4}}, "did you mean 'd_state'"),
        ({"ssm_cfg": {"dt_init": "zero"}}, "dt_init"),
        ({"ssm_cfg": {"dt_rank": 0}}, "dt_rank must be positive"),
        ({"ssm_cfg": {"dt_min": 2.0}}, "must not exceed dt_max"),
        ({"delta_ratio": 0}, "delta_ratio must be positive"),
        ({"delta_ratio": -1}, "delta_ratio must be positive"),
    ],
)
def test_bad_configs(tmp_path, change, message):
    config, weights = make().to_state_spaces()
    write_state_spaces(tmp_path, config | change, weights)
    with pytest.raises(ModelError, match=message):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("preset", "count"),
    [
        ("mamba-130m", 129_135_360),
        ("mamba-370m", 371_516_416),
        ("mamba-790m", 793_204_224),
        ("mamba-1.4b", 1_372_178_432),
        ("mamba-2.8b", 2_768_345_600),
    ],
)
def test_presets_have_the_published_sizes(preset, count):
    assert sum(weight.numel() for weight in plan_model(preset).model.parameters()) == count


def test_initialisation():
    torch.manual_seed(0)
    model = load_model("mamba-130m", d_model=64, n_layer=4, vocab_size=300, dt_init_floor=0.002, bias=True)
    mixer = model.blocks()[1].mixer
    assert model.lm_head.weight is model.backbone.embeddings.weight
    assert model.lm_head.weight.std().item() == pytest.approx(0.02, rel=0.05)
    assert_near(mixer.A_log.exp(), torch.arange(1.0, 17).expand(128, 16))
    steps = F.softplus(mixer.dt_proj.bias)
    assert steps.min().item() == pytest.approx(0.002, rel=1e-3) and 0.07 < steps.max() <= 0.1
    fan_ins = {"in_proj": 64, "conv1d": 4, "x_proj": 128, "dt_proj": 4, "out_proj": 128 * 4}
    for name, fan_in in fan_ins.items():
        assert 0.95 < mixer.get_submodule(name).weight.abs().max() * math.sqrt(fan_in) <= 1, name
    assert mixer.D.eq(1).all() and not mixer.in_proj.bias.any() and not mixer.out_proj.bias.any()
    assert {name.split(".")[-1] for name, _ in model.named_parameters() if not model.decays(name)} == {"A_log", "D"}
    constant = Mamba(MambaConfig(d_model=64, n_layer=1, vocab_size=8, dt_init="constant", dt_scale=3))
    assert constant.blocks()[0].mixer.dt_proj.weight.eq(1.5).all()


@pytest.mark.parametrize("changes", VARIANTS)
@pytest.mark.parametrize("grad", [False, True])
def test_any_split_equals_one_pass(backend, changes, grad):
    model, ids = make(delta_ratio=0.5, **changes), tokens(3, 80)
    whole, state, pieces = model(ids), model.zero_state(3), []
    for piece in ids.split([1, 2, 1, 3, 0, 40, 1, 32], dim=1):
        before = [[tensor.clone() for tensor in layer] for layer in state]
        with torch.set_grad_enabled(grad):
            output = model(piece, state)
        torch.testing.assert_close(state, before, rtol=0, atol=0)
        pieces.append(output.logits)
        state = output.state
    assert_near(torch.cat(pieces, 1), whole.logits)
    assert_same_state(state, whole.state)
    assert_near(model(ids, last_only=True).logits, whole.logits[:, -1:])
    if grad:
        parameters = list(model.parameters())
        gradients = [torch.autograd.grad(x.square().sum(), parameters) for x in (torch.cat(pieces, 1), whole.logits)]
        for pair in zip(*gradients, strict=True):
            assert_near(*pair)


def test_a_token_changes_no_earlier_logit(backend):
    model, ids = make(), tokens()
    changed = ids.clone()
    changed[:, 17] = (ids[:, 17] + 1) % 61
    moved = (model(ids).logits != model(changed).logits).any(-1)
    assert not moved[:, :17].any() and moved[:, 17:21].all()


def test_a_reset_starts_one_lane_afresh(backend):
    model, ids = make(), tokens()
    reset = torch.zeros_like(ids, dtype=torch.bool)
    reset[0, 13] = True
    state = model(ids).state
    output, plain, fresh = model(ids, state, reset=reset), model(ids, state), model(ids[:1, 13:])
    assert_near(output.logits[:1, 13:], fresh.logits)
    assert_same_state(output.state, fresh.state, slice(0, 1))
    assert_near(output.logits[0, :13], plain.logits[0, :13])
    assert_near(output.logits[1], plain.logits[1])


def test_padding_changes_neither_logits_nor_state(backend):
    model, ids = make(bias=True), tokens(3, 12)
    mask = torch.tensor([[0] * 5 + [1] * 7, [1] * 2 + [0] * 10, [0] * 12]).bool()
    padded = model(ids, model(ids).state, mask=mask)
    for row in range(3):
        alone = model(ids[row, mask[row]][None], model(ids[row, None]).state)
        assert_near(padded.logits[row, mask[row]], alone.logits[0])
        assert_same_state(padded.state, alone.state, slice(row, row + 1))
    assert model(ids, targets=ids, mask=mask.long()).count == 9


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_keeps_a_float32_state(backend, autocast):
    model, ids = make(), tokens(length=10)
    expected = model(ids).logits
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        output = (model if autocast else model.bfloat16())(ids)
        loss = model(ids, output.state, targets=ids).loss_sum
    loss.backward()
    assert_near(output.logits, expected, tolerance=0.05)
    assert {tensor.dtype for layer in output.state for tensor in layer} == {loss.dtype} == {torch.float32}
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())


def test_bad_inputs():
    model = make()
    with pytest.raises(ModelError, match="token id 64 is outside"):
        model(torch.tensor([[64]]))
    with pytest.raises(ModelError, match="holds 3 rows, but the input has 2"):
        model(tokens(), model.zero_state(3))
    with pytest.raises(ModelError, match="each of 2 layers"):
        model(tokens(), model.zero_state(2)[:1])
    with pytest.raises(ModelError, match=r"layer 0 \(MambaMixer\) has shapes .*do not fit"):
        model(tokens(), make(d_state=4).zero_state(2))
