"""mamba-ssm's norms and fused mixers against their equations, and its own models where it is installed."""

import itertools
import sys
import types
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from op_checks import assert_matches, assert_near

from longzoo.kernels import compat


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def randoms(**shapes):
    return {name: torch.randn(shape) / 2 for name, shape in shapes.items()}


def normalised(x, weight, bias=None, rms=True, size=None, eps=1e-6):
    runs = x.split(size or x.shape[-1], -1)
    y = torch.cat([(F.rms_norm if rms else F.layer_norm)(run, run.shape[-1:], eps=eps) for run in runs], -1)
    return y * weight + (0 if bias is None else bias)


@pytest.mark.parametrize(("rms", "biased", "first", "size"), list(itertools.product(*[[False, True]] * 3, [None, 4])))
def test_gated_norms(rms, biased, first, size):
    def expected(x, z, weight, bias=None):
        norm = partial(normalised, weight=weight, bias=bias, rms=rms, size=size, eps=0.1)
        return norm(x) * F.silu(z) if first else norm(x * F.silu(z))

    tensors = randoms(x=(2, 3, 12), z=(2, 3, 12), weight=(12,)) | (randoms(bias=(12,)) if biased else {})
    function = compat.rmsnorm_fn if rms else compat.layernorm_fn
    assert_matches(partial(function, bias=None, eps=0.1, group_size=size, norm_before_gate=first), expected, tensors)
    if rms != biased:
        module = (compat.RMSNormGated if rms else compat.LayerNorm)(12, 0.1, size, first)
        x, z = tensors.pop("x"), tensors.pop("z")
        assert_near(module(x, z), expected(x, z, 1))
        module.load_state_dict(tensors)
        assert_near(module(x, z), expected(x, z, **tensors))


@pytest.mark.parametrize(("rms", "biased", "added"), list(itertools.product([False, True], repeat=3)))
def test_residual_norms(rms, biased, added):
    def expected(x, weight, bias=None, residual=0):
        return normalised(x + residual, weight, bias, rms, eps=0.1), x + residual

    tensors = randoms(x=(2, 3, 12), weight=(12,)) | (randoms(bias=(12,)) if biased else {})
    tensors |= randoms(residual=(2, 3, 12)) if added else {}
    function = partial(compat.rms_norm_fn if rms else compat.layer_norm_fn, bias=None, eps=0.1, prenorm=True)
    assert_matches(function, expected, tensors)
    y, total = function(**tensors | {"x": tensors["x"].bfloat16()}, residual_in_fp32=not added)
    assert (y.dtype, total.dtype) == (torch.bfloat16, torch.float32)


def test_the_norm_module_drops_only_its_input_and_only_in_training():
    norm, x = compat.RMSNorm(64, dropout_p=0.5), torch.ones(4, 64)
    y, total = norm(x, x, prenorm=True)
    assert total.unique().tolist() == [1, 3] and list(norm.state_dict()) == ["weight"] and norm.bias is None
    assert_near(y, normalised(total, 1, eps=1e-5))
    assert_near(norm.eval()(x, x), x)


def convolved(x, weight, bias):
    return F.silu(F.conv1d(F.pad(x.mT, (weight.shape[-1] - 1, 0)), weight, bias, groups=len(weight))).mT


def recurrence(x, step, A, B, C, state):
    """x, step: (b, l, d). A: (d, n). B, C: (b, l, d, n)."""
    ys = []
    for t in range(x.shape[1]):
        state = (step[:, t, :, None] * A).exp() * state + (step * x)[:, t, :, None] * B[:, t]
        ys.append((state * C[:, t]).sum(-1))
    return torch.stack(ys, 1), state


def inner_inputs(rows=8):
    tensors = randoms(xz=(2, 12, 9), conv1d_weight=(6, 1, 4), conv1d_bias=(6,), D=(6,), delta_bias=(6,))
    tensors |= randoms(x_proj_weight=(rows, 6), delta_proj_weight=(6, 2), out_proj_weight=(5, 6), out_proj_bias=(5,))
    return tensors | {"A": -torch.rand(6, 3)}


@pytest.mark.parametrize(
    "extras",
    [
        {},
        {"B": (6, 3)},
        {"B_proj_bias": (3,), "C_proj_bias": (3,), "b_rms_weight": (3,), "c_rms_weight": (3,), "dt_rms_weight": (6,)},
    ],
)
def test_mamba_inner_fn(extras):
    def expected(xz, A, D, **t):
        def finish(v, bias, weight):
            return normalised(v + t.get(bias, 0), t[weight]) if weight in t else v

        x = convolved(xz[:, :6].mT, t["conv1d_weight"], t["conv1d_bias"])
        low = x @ t["x_proj_weight"].T
        step = F.softplus(finish(low[..., :2] @ t["delta_proj_weight"].T, None, "dt_rms_weight") + t["delta_bias"])
        B = t["B"].expand(2, 9, 6, 3) if "B" in t else finish(low[:, :, None, 2:5], "B_proj_bias", "b_rms_weight")
        y, _ = recurrence(x, step, A, B, finish(low[:, :, None, -3:], "C_proj_bias", "c_rms_weight"), 0)
        return ((y + D * x) * F.silu(xz[:, 6:].mT)) @ t["out_proj_weight"].T + t["out_proj_bias"]

    assert_matches(compat.mamba_inner_fn, expected, inner_inputs(5 if "B" in extras else 8) | randoms(**extras))


def split_inputs(mlp=0):
    """4 heads of 3 channels, and 2 groups of 5 states."""
    tensors = randoms(zxbcdt=(2, 9, 2 * mlp + 48), conv1d_weight=(32, 4), conv1d_bias=(32,), dt_bias=(4,), D=(4, 3))
    return tensors | {"A": -torch.rand(4)}


split_scan = partial(compat.mamba_split_conv1d_scan_combined, chunk_size=8, ngroups=2)


@pytest.mark.parametrize(("mlp", "norm"), [(0, "first"), (2, "last"), (2, None)])
def test_mamba_split_conv1d_scan_combined(mlp, norm):
    def expected(zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, initial_states, **t):
        z0, x0, z, xBC, dt = zxbcdt.split([mlp, mlp, 12, 32, 4], 2)
        x, B, C = convolved(xBC, conv1d_weight[:, None], conv1d_bias).split([12, 10, 10], 2)
        B, C = (factor.view(2, 9, 2, 5).repeat_interleave(6, 2) for factor in (B, C))
        step = F.softplus(dt + dt_bias).clamp(0.4, 1).repeat_interleave(3, 2)
        y, state = recurrence(x, step, A.repeat_interleave(3)[:, None], B, C, initial_states.flatten(1, 2))
        y, gate = y + D.flatten() * x, F.silu(z)
        rms = partial(normalised, weight=t.get("rmsnorm_weight"), size=6, eps=0.1)
        y = torch.cat([F.silu(z0) * x0, rms(y) * gate if norm == "first" else rms(y * gate) if norm else y * gate], 2)
        return y @ t["outproj_weight"].T + t["outproj_bias"] if norm else y, state.view(2, 4, 3, 5)

    tensors = split_inputs(mlp) | randoms(initial_states=(2, 4, 3, 5))
    tensors |= randoms(rmsnorm_weight=(12,), outproj_weight=(7, mlp + 12), outproj_bias=(7,)) if norm else {}
    options = dict(dt_limit=(0.4, 1), return_final_states=True, rmsnorm_eps=0.1, norm_before_gate=norm == "first")
    assert_matches(partial(split_scan, **options), expected, tensors)


def test_the_fused_function_keeps_documents_and_padding_apart():
    tensors = split_inputs() | randoms(D=(4,))
    run, row = partial(split_scan, headdim=3), tensors.pop("zxbcdt")
    y = run(row, **tensors, seq_idx=torch.tensor([0, 0, 0, 1, 1, 1, 1, -1, -1]).expand(2, -1))
    assert_near(y, torch.cat([run(row[:, :3], **tensors), run(row[:, 3:7], **tensors), torch.zeros(2, 2, 12)], 1))


def test_what_cannot_be_honoured_is_refused_by_name():
    x, norm = torch.ones(2, 4), partial(compat.rms_norm_fn, torch.ones(2, 4), torch.ones(4), None)
    inner, split = partial(compat.mamba_inner_fn, **inner_inputs()), partial(split_scan, **split_inputs())
    for function, mistakes in {
        norm: dict(x1=x, weight1=x[0], bias1=x[0], rowscale=x[:, 0], return_dropout_mask=True, residual=x[0]),
        partial(compat.rmsnorm_fn, x, x[0], None): dict(group_size=3, z=x[0]),
        inner: dict(checkpoint_lvl=2, x_proj_weight=torch.ones(7, 6)),
        partial(inner, B=torch.ones(6, 3)): dict(B_proj_bias=torch.ones(3), b_rms_weight=torch.ones(3)),
        split: dict(outproj_bias=x[0], ngroups=4, zxbcdt=torch.ones(2, 9, 49)),
        partial(split, D=x[0]): dict(headdim=None),
    }.items():
        for name, value in mistakes.items():
            with pytest.raises(ValueError, match=name):
                function(**{name: value})


@pytest.fixture
def their_model(mamba_ssm, monkeypatch):
    """Builds mamba-ssm's language model, with compat in the place of each module of kernels that it imports."""
    gated = types.SimpleNamespace(RMSNorm=compat.RMSNormGated)
    ops = dict.fromkeys(("layer_norm", "ssd_combined", "selective_state_update"), compat) | {"layernorm_gated": gated}
    others = ("mamba_ssm.ops.selective_scan_interface", "causal_conv1d", "causal_conv1d.causal_conv1d_varlen")
    for name, module in ({f"mamba_ssm.ops.triton.{op}": ops[op] for op in ops} | dict.fromkeys(others, compat)).items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: None)  # their generate makes two, to time itself
    models = mamba_ssm("models.mixer_seq_simple")
    return lambda **config: models.MambaLMHeadModel(models.MambaConfig(d_model=16, n_layer=2, vocab_size=24, **config))


MAMBA2 = dict(layer="Mamba2", d_state=8, headdim=8)


@pytest.mark.parametrize("family", ["mamba", "mamba2"])
def test_their_models_train_as_transformers_do(their_model, family):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = dict(state_size=8, head_dim=8, num_heads=4, n_groups=1, chunk_size=8) if family == "mamba2" else {}
    config = AutoConfig.for_model(
        family, hidden_size=16, num_hidden_layers=2, vocab_size=24, tie_word_embeddings=True, **sizes
    )
    model, oracle = their_model(ssm_cfg=MAMBA2 if sizes else {}), AutoModelForCausalLM.from_config(config)
    oracle.load_state_dict({name.replace("embedding", "embeddings"): x for name, x in model.state_dict().items()})
    ids, results = torch.randint(24, (2, 19)), []
    for each in (model, oracle):
        logits = each(ids).logits
        logits.sin().sum().backward()
        results.append([logits, *(parameter.grad for _, parameter in sorted(each.named_parameters()))])
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected)


@pytest.mark.parametrize(
    "config",
    [
        {},
        dict(rms_norm=False, d_intermediate=8),
        dict(ssm_cfg=MAMBA2),
        dict(ssm_cfg=MAMBA2 | dict(ngroups=2, d_ssm=16, norm_before_gate=True), fused_add_norm=False),
        dict(ssm_cfg=MAMBA2 | dict(rmsnorm=False, bias=True)),
    ],
)
def test_their_models_generate_what_one_pass_gives(their_model, config):
    model = their_model(**config)
    out = model.generate(torch.randint(24, (2, 3)), max_length=9, output_scores=True, return_dict_in_generate=True)
    assert_near(torch.stack(out.scores, 1), model(out.sequences.clone()).logits[:, 2:-1])


@torch.no_grad()
def test_their_mamba2_continues_packed_prompts(their_model, mamba_ssm):
    model, ids = their_model(ssm_cfg=MAMBA2), torch.randint(24, (1, 12))
    cache = mamba_ssm("utils.generation").InferenceParams(max_seqlen=16, max_batch_size=2)
    seq_idx, bounds = torch.tensor([[0] * 2 + [1] * 6 + [-1] * 4]), torch.tensor([0, 2, 8])
    model(ids, inference_params=cache, seq_idx=seq_idx, cu_seqlens=bounds)
    cache.seqlen_offset = 1
    stepped = model(ids[0, [2, 8], None], inference_params=cache).logits
    assert_near(stepped, torch.cat([model(ids[:, :3]).logits[:, -1:], model(ids[:, 2:9]).logits[:, -1:]]))


def test_a_complex_mamba_inner_fn_against_mamba_ssm(mamba_ssm, monkeypatch):
    theirs = mamba_ssm("ops.selective_scan_interface")
    monkeypatch.setattr(theirs, "selective_scan_fn", theirs.selective_scan_ref)
    monkeypatch.setattr(theirs, "causal_conv1d_fn", compat.causal_conv1d_fn)
    tensors = inner_inputs(14) | {"A": torch.complex(-torch.rand(6, 3), torch.randn(6, 3))}
    assert_near(compat.mamba_inner_fn(**tensors), theirs.mamba_inner_ref(**tensors))
