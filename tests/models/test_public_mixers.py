"""The mixers that are written with the public interface, against their papers' equations and other programs."""

import copy
import importlib.util
import runpy
from pathlib import Path

import mixer_equations
import pytest
import torch
from launch import ROOT

from longzoo import load_model, trace
from longzoo.models.contract import mixer_model
from longzoo.models.errors import ModelError
from longzoo.models.layers import Context
from longzoo.models.layers.split import Split
from longzoo.models.registry import MIXERS
from longzoo.models.simulated_ranks import on_ranks
from longzoo.models.state import memories, tensors

NAMES = ["gla", "kda", "rwkv7", "mlstm", "slstm", "delta_product", "ttt_linear", "short_conv"]
WIDTH, HEADS, CPU = 64, 2, torch.device("cpu")


def build(name, noise=0.1, **options):
    """A mixer with noise on every weight, so that none can be ignored unnoticed."""
    torch.manual_seed(0)
    mixer = MIXERS.all()[name](WIDTH, **options)
    for weight in mixer.parameters():
        weight.data += noise * torch.randn_like(weight)
    if name == "mlstm" and noise:  # one head then divides by |n·q| at most tokens, and the other by 1
        mixer.input_bias.data = torch.tensor([2.0, -4.0])
    return mixer


def run(mixer, x):
    return mixer(x, mixer.zero_state(len(x), CPU), Context())[0]


def assert_near(found, wanted, name="output"):
    assert (found - wanted).abs().max() <= 1e-4 * wanted.abs().max(), name


def assert_follows_its_equations(name, mixer, length=70, **options):
    x = torch.randn(2, length, WIDTH, requires_grad=True)
    wide = {key: leaf.detach().double().requires_grad_() for key, leaf in [*mixer.named_parameters(), ("x", x)]}
    found = run(mixer, x)
    wanted = torch.stack([getattr(mixer_equations, name)(wide, row, HEADS, **options) for row in wide["x"]])
    assert_near(found, wanted)
    direction = torch.randn_like(found)
    ours = torch.autograd.grad(found, [*mixer.parameters(), x], direction)
    theirs = torch.autograd.grad(wanted, list(wide.values()), direction.double())
    for key, a, b in zip(wide, ours, theirs, strict=True):
        assert_near(a, b, key)


@pytest.mark.parametrize(
    ("name", "sizes", "options"),
    [
        *((name, {}, {}) for name in NAMES),
        ("gla", dict(key_dim=32, gate_rank=3), {}),
        ("kda", dict(d_conv=2), dict(max_beta=2)),
        ("rwkv7", dict(rank=5), {}),
        ("delta_product", {}, dict(steps=3, max_beta=1)),
        ("ttt_linear", dict(d_conv=2), dict(learning_rate=0.3)),
        ("short_conv", dict(d_conv=5, bias=True), {}),
    ],
)
def test_outputs_and_gradients_follow_the_paper(name, sizes, options):
    assert_follows_its_equations(name, build(name, **sizes, **options), **options)


@pytest.mark.parametrize("bias", [-300, 300])
def test_slstm_with_input_gates_whose_exponential_float32_cannot_hold(bias):
    mixer, x = build("slstm"), torch.randn(2, 20, WIDTH)
    wanted = run(mixer, x)
    mixer.bias.data[:, 0] += bias  # it scales c and n alike
    assert_near(found := run(mixer, x), wanted)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(found.sum(), list(mixer.parameters())))


def test_mlstm_with_its_gates_at_their_caps():
    mixer = build("mlstm")
    mixer.input_bias.data.fill_(1000), mixer.forget_bias.data.fill_(1000)
    x = torch.randn(1, 2000, WIDTH)
    assert run(mixer, x).isfinite().all() and run(mixer.half(), x.half()).isfinite().all()


@pytest.mark.parametrize("name", ["rwkv7", "delta_product"])
def test_a_token_can_flip_the_sign_of_what_the_state_holds(name):
    mixer, x = build(name), 3 * torch.randn(16, 1, WIDTH)
    for key, weight in mixer.named_parameters():
        weight.data += {"a_bias": 5, "w_bias": 5, "A_log": -5}.get(key, 0)
    zero = mixer.zero_state(16, CPU)
    ends = [mixer(x, zero._replace(memory=S), Context())[1].memory for S in (zero.memory, zero.memory + torch.eye(32))]
    eigenvalues = torch.linalg.eigvals(ends[1] - ends[0])
    assert eigenvalues.real.min() < -0.4 and eigenvalues.abs().max() < 1.0001


def same_as(theirs, weights, mixer):
    """Give transformers' layer the mixer's weights. Ours is then expected to give its output."""
    theirs.load_state_dict({key: weight.view_as(theirs.get_parameter(key)) for key, weight in weights.items()})
    x = torch.randn(2, 70, WIDTH)
    with torch.no_grad():
        wanted = theirs(x)
        assert_near(run(mixer, x), wanted[0] if isinstance(wanted, tuple) else wanted)


def renamed(mixer, **names):
    return {f"{theirs}.weight": mixer.get_parameter(f"{ours}.weight") for theirs, ours in names.items()}


def test_kda_is_kimi_linears():
    kimi = pytest.importorskip("transformers.models.kimi_linear.modeling_kimi_linear")
    config = kimi.KimiLinearConfig(hidden_size=WIDTH, linear_head_dim=32, linear_num_heads=HEADS)
    mixer = build("kda")
    weights = renamed(mixer, conv1d="conv", b_proj="beta_proj", o_norm="norm", o_proj="out_proj")
    weights |= renamed(mixer, g_a_proj="gate_down", g_b_proj="gate_up")
    decay = renamed(mixer, f_a_proj="decay_down", f_b_proj="decay_up") | dict(A_log=mixer.A_log, dt_bias=mixer.dt_bias)
    weights |= {f"forget_gate.{key}": weight for key, weight in decay.items()}
    weights |= {f"{name}_proj.weight": part for name, part in zip("qkv", mixer.qkv_proj.weight.chunk(3), strict=True)}
    same_as(kimi.KimiLinearDeltaAttention(config, 0), weights, mixer)


def test_mlstm_is_xlstms():
    xlstm = pytest.importorskip("transformers.models.xlstm.modeling_xlstm")
    if not hasattr(xlstm, "xLSTMLayer"):
        pytest.skip("transformers uses the xlstm package in place of its own layer")
    mixer = build("mlstm")
    weights = renamed(mixer, q="q_proj", k="k_proj", v="v_proj", ogate_preact="gate_proj", out_proj="out_proj")
    weights |= renamed(mixer, igate_preact="input_proj", fgate_preact="forget_proj", multihead_norm="norm")
    weights |= {"igate_preact.bias": mixer.input_bias, "fgate_preact.bias": mixer.forget_bias}
    config = xlstm.xLSTMConfig(hidden_size=WIDTH, num_heads=HEADS, autocast_kernel_dtype="float32")
    same_as(xlstm.xLSTMLayer(config), weights, mixer)


@pytest.mark.parametrize("bias", [False, True])
def test_short_conv_is_lfm2s(bias):
    lfm2 = pytest.importorskip("transformers.models.lfm2.modeling_lfm2")
    mixer = build("short_conv", bias=bias)
    same_as(lfm2.Lfm2ShortConv(lfm2.Lfm2Config(hidden_size=WIDTH, conv_bias=bias), 0), mixer.state_dict(), mixer)


def naive(op, function):
    """A plain PyTorch op of flash-linear-attention. Its file is run alone, since the package wants a GPU."""
    spec = importlib.util.find_spec("fla")
    file = spec and Path(spec.submodule_search_locations[0], "ops", op, "naive.py")
    if not file or not file.exists():
        pytest.skip(f"flash-linear-attention's {op} is not installed")
    return runpy.run_path(str(file))[function]


def recurrence_of(name, function, monkeypatch):
    """The arguments, the weights and the output of the call that the mixer `name` makes to `function`."""
    module, calls = importlib.import_module(f"longzoo.models.{name}"), []
    original = getattr(module, function)

    def spy(*arguments, **keywords):
        calls.append((arguments, keywords, original(*arguments, **keywords)))
        return calls[-1][2]

    monkeypatch.setattr(module, function, spy)
    with torch.no_grad():
        run(build(name), torch.randn(2, 40, WIDTH))
    [(arguments, keywords, (output, _))] = calls
    return arguments, keywords, output


def test_gla_is_flas(monkeypatch):
    theirs = naive("gla", "naive_recurrent_gla")
    (q, k, v, log_decay, _), _, o = recurrence_of("gla", "linear_attention", monkeypatch)
    assert_near(o, theirs(q * q.shape[-1] ** 0.5, k, v, log_decay)[0])


def test_delta_product_is_flas(monkeypatch):
    theirs = naive("gated_delta_product", "naive_recurrent_gated_delta_product")
    (_, v, q, k, beta, decay), _, o = recurrence_of("delta_product", "delta_product", monkeypatch)
    k, v, beta = (x.transpose(2, 3).flatten(1, 2) for x in (k, v, beta))
    assert_near(o, theirs(q, k, v, decay.log(), beta, scale=1, num_householder=2)[0])


def test_rwkv7_is_flas(monkeypatch):
    theirs = naive("generalized_delta_rule/dplr", "dplr_recurrence")
    (_, *tokens), _, o = recurrence_of("rwkv7", "rwkv7", monkeypatch)
    v, r, k, w, kappa, a = (x.transpose(1, 2) for x in tokens)
    assert_near(o, theirs(r * 32**0.5, k, v, -kappa, kappa * a, w.log())[0].transpose(1, 2))


def test_slstm_is_flas(monkeypatch):
    theirs = naive("slstm", "naive_recurrent_slstm")
    (_, gates), weights, h = recurrence_of("slstm", "slstm", monkeypatch)
    assert_near(h, theirs((gates + weights["bias"]).transpose(2, 3), weights["R"])[0])


def test_ttt_linear_is_flas_with_a_mini_batch_of_one(monkeypatch):
    """Theirs adds the norm's input to its output, where the paper adds q. So their first term is taken off."""
    theirs = naive("ttt", "chunk_ttt_linear_ref")
    (_, q, k, v, eta), w, o = recurrence_of("ttt_linear", "ttt_linear", monkeypatch)
    start = dict(initial_state=w["W0"], initial_state_bias=w["b0"][:, None], output_final_state=True)
    _, W, b = theirs(q.clone(), k, v, w["gain"], w["shift"], eta[..., None], scale=1, mini_batch_size=1, **start)
    z = (q[:, -1, :, None] @ W + b)[:, :, 0]
    assert_near(o[:, -1], q[:, -1] + w["gain"] * mixer_equations.standard(z, 1e-6) + w["shift"])


def test_the_first_weights_are_the_authors():
    rwkv, slstm, mlstm, kda = (build(name, noise=0) for name in ("rwkv7", "slstm", "mlstm", "kda"))
    for n in (0, 13, 32, 63):
        line, zigzag = n / 63 - 0.5, (n % 32 - 15.5) * abs(n % 32 - 15.5) / 15.5**2
        wanted = [-6 + 6 * n / 63 + 0.5 + 2.5 * zigzag, -0.19 + 0.3 * zigzag + 0.4 * line, 0.71 - 0.1 * line]
        wanted += [1 - (n / 64) ** power for power in (0.2, 0.7, 0.7, 0.9, 0.9, 0.2)]
        found = [weight[n].item() for weight in (rwkv.w_bias, rwkv.a_bias, rwkv.removal, *rwkv.blends)]
        assert found == pytest.approx(wanted, abs=1e-5)
    assert_near(rwkv.k_proj.weight @ rwkv.k_proj.weight.T, 0.01 * torch.eye(WIDTH))
    assert not any(weight.any() for weight in (rwkv.out_proj.weight, rwkv.w_proj.down.weight, slstm.R))
    assert slstm.bias[1, :, [0, -1]].tolist() == [[0, 0], [5, -7], [0, 0], [0, 0]]
    assert (mlstm.input_bias.tolist(), mlstm.forget_bias.tolist()) == ([-10, -10], [3, 6])
    assert mlstm.v_proj.weight.std().item() == pytest.approx((2 / 5 / WIDTH) ** 0.5, rel=0.05)
    steps = torch.nn.functional.softplus(kda.dt_bias)
    assert 0.001 <= steps.min() < 0.002 and 0.05 < steps.max() <= 0.1 and (kda.A_log >= 0).all()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("d_model", [32, 96, 768])
def test_d_model_alone_is_enough_on_the_meta_device(name, d_model):
    with torch.device("meta"):
        mixer = MIXERS.all()[name](d_model)
    assert mixer.fixed_state and all(x.dtype == torch.float32 for x in tensors(mixer.blank_state))
    matrices = sum(weight.numel() for weight in mixer.parameters() if weight.dim() == 2 and min(weight.shape) > 8)
    assert 6 * matrices < mixer.flops_per_token(100) < 12 * matrices + 100 * d_model


@pytest.mark.parametrize("name", NAMES)
def test_what_the_optimiser_and_trace_are_told(name):
    model = load_model("hybrid-tiny", layers=[name], n_layer=1, d_model=WIDTH, mlp_width=0)
    for key, _ in model.named_parameters():
        assert model.decays(key) == key.endswith(("proj.weight", "down.weight", "up.weight", ".W", "embeddings.weight"))
    assert bool(memories(model.zero_state(1), model)) == (name != "short_conv")
    [layer] = trace(model, torch.randint(256, (2, 9))).layers
    units = {"gla": 32, "kda": WIDTH, "rwkv7": WIDTH, "mlstm": HEADS, "delta_product": HEADS}.get(name)
    assert layer.log_decay is None if units is None else layer.log_decay.shape == (2, 9, units)
    assert units is None or (layer.log_decay < 0).all()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_shared_bytes_are_what_a_rank_receives(name, dtype):
    model, ids = mixer_model(name, 64).to(dtype).train(), torch.zeros(1, 200, dtype=torch.int64)

    def received(group):
        own = copy.copy(model)
        own.split = Split(group, 2 * 200)
        own(ids, targets=ids).loss_sum.backward()
        return group.received

    declared = sum(mixer.shared_bytes(200, dtype.itemsize) for mixer in model.backbone.mixers())
    assert on_ranks(2, received) == [2 * declared] * 2


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        *((name, dict(head_dim=24), "heads of 24 channels do not fill a width of 64") for name in NAMES[:-1]),
        ("gla", dict(key_dim=0), "key_dim must be from 1 to"),
        ("gla", dict(gate_rank="low"), "'gate_rank' must be int, not 'low'"),
        ("kda", dict(max_beta=3), "max_beta must be positive and at most 2"),
        ("kda", dict(heads=2), "unexpected keyword argument 'heads'"),
        ("rwkv7", dict(rank=-1), "rank must be from 1 to"),
        ("mlstm", dict(head_dim=1), "head_dim must be from 2 to"),
        ("slstm", dict(d_conv=0), "d_conv must be from 1 to"),
        ("delta_product", dict(steps=17), "steps must be at most 16"),
        ("ttt_linear", dict(learning_rate=0), "learning_rate must be positive"),
        ("short_conv", dict(bias="no"), "'bias' must be bool"),
    ],
)
def test_a_bad_option_is_named(name, options, complaint):
    with pytest.raises(ModelError, match=complaint):
        load_model("hybrid-tiny", layers=[name], d_model=WIDTH, mixers={name: options})


@pytest.mark.parametrize("name", NAMES)
def test_no_line_is_about_resets_padding_ranks_or_decoding(name):
    source = (ROOT / f"models/{name}.py").read_text()
    assert "context." not in source and "record_step" not in source
