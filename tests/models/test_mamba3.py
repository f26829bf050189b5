"""Mamba-3 against its equations, a step at a time in float64."""

import copy
import json
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from op_checks import assert_matches, assert_near
from zoo import tiny

from longzoo import load_model
from longzoo.kernels.rotary import rotate
from longzoo.kernels.ssd import ssd
from longzoo.kernels.ssd.op import general_ssd
from longzoo.models.layers import Context
from longzoo.models.loading import plan_model
from longzoo.models.mamba3 import Mamba3Config, Mamba3Mixer, Mamba3State
from longzoo.tools.convert import main as convert
from longzoo.utils.bptt import backward_windows


def equations(m, u, state, reset, mask):
    c, outputs = m.config, []
    H, P, N, G, turning = c.heads, c.headdim, c.d_state, c.ngroups, 2 * c.angles
    for t in range(u.shape[1]):
        z, x, B, C, dt, a, trap, angle = (u[:, t] @ m.in_proj.weight.T).split(
            [H * P, H * P, G * N, G * N, H, H, H, c.angles], -1
        )
        phase, h, k0, x0 = (part * ~reset[:, t].view(-1, *[1] * (part.dim() - 1)) for part in state)
        step, mix, x = F.softplus(dt + m.dt_bias)[..., None], trap.sigmoid()[..., None], x.view(-1, H, P)
        rate = F.softplus(a) if c.A_activation == "softplus" else torch.where(a >= 0, 1 + a, 1 / (1 - a.clamp(max=0)))
        phase = phase + math.pi * angle.tanh()[:, None] * step
        turned = []
        for y, norm, bias in ((B, m.B_norm, m.B_bias), (C, m.C_norm, m.C_bias)):
            y = F.rms_norm(y.view(-1, G, N), (N,), norm.weight, 1e-5).repeat_interleave(H // G, 1) + bias[:, 0]
            pairs = torch.complex(y[..., :turning:2], y[..., 1:turning:2]) * torch.exp(1j * phase)
            turned.append(torch.cat((torch.view_as_real(pairs).flatten(-2), y[..., turning:]), -1))
        k, q = turned
        decay = (-rate.clamp(min=1e-4)[..., None] * step).exp()[..., None]
        h = (
            decay * (h + ((1 - mix) * step * x0)[..., None] * k0[:, :, None])
            + (mix * step * x)[..., None] * k[:, :, None]
        )
        y = (h * q[:, :, None]).sum(-1) + m.D[:, None] * x
        y = F.rms_norm(y, (P,), eps=1e-5).flatten(1) * m.norm.weight if c.is_outproj_norm else y.flatten(1)
        outputs.append((y * F.silu(z)) @ m.out_proj.weight.T)
        state = [
            new.where(mask[:, t].view(-1, *[1] * (new.dim() - 1)), old)
            for new, old in zip((phase, h, k, x), state, strict=True)
        ]
    return torch.stack(outputs, 1), Mamba3State(*state)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("length", "options"),
    [(70, {}), (1, {}), (9, dict(is_outproj_norm=True, A_activation="softplus", rope_fraction=1.0, d_state=22))],
)
def test_outputs_state_and_gradients(backend, length, options, monkeypatch):
    monkeypatch.setenv("LONGZOO_BACKEND", backend)
    torch.manual_seed(0)
    ours = Mamba3Mixer(Mamba3Config(**dict(d_model=12, d_state=13, headdim=6, ngroups=2) | options))
    for name, weight in ours.named_parameters():
        weight.data.normal_(-3.0 if name == "dt_bias" else 0.0, 0.4)
    mask = torch.rand(3, length) < torch.tensor([[1], [0.7], [0]])
    reset, results = (torch.rand(3, length) < 0.04) & mask, []
    given = [torch.randn(3, length, 12), *map(torch.randn_like, ours.zero_state(3, "cpu"))]
    for mixer in (ours, copy.deepcopy(ours).double()):
        u, *start = leaves = [x.to(mixer.D.dtype, copy=True).requires_grad_() for x in given]
        y, end = (
            ours(u, Mamba3State(*start), Context(reset, mask))
            if mixer is ours
            else equations(mixer, u, start, reset, mask)
        )
        outputs = [y * mask[..., None], end.angle.sin(), end.angle.cos(), *end[1:]]
        loss = sum((x * torch.arange(x.numel()).view(x.shape).sin()).sum() for x in outputs)
        results.append([*outputs, *torch.autograd.grad(loss, [*leaves, *mixer.parameters()])])
    for index, pair in enumerate(zip(*results, strict=True)):
        assert_near(*pair, index)


def test_the_general_ssd_holds_mamba2s_and_runs_on_triton():
    from triton_checks import on_triton

    torch.manual_seed(0)
    x, (B, C), step, A = torch.randn(1, 40, 2, 3), torch.randn(2, 1, 40, 2, 5), torch.rand(1, 40, 2) / 9, -torch.rand(2)
    torch.testing.assert_close(general_ssd(x, A * step, step, step, B, C), ssd(x, step, A, B, C))
    inputs = dict(
        x=x, log_decay=A * step.flip(1), step=step, own_step=step / 3, B=B, C=C, initial_state=torch.randn(1, 2, 3, 5)
    )
    assert_matches(on_triton(general_ssd), partial(general_ssd, backend="reference"), inputs)


def test_the_phase_keeps_its_precision_over_a_million_steps():
    one, rate = torch.ones(1, 1, 1, 2).expand(1, 2**20, 1, 2), torch.full((1, 2**20, 1), 0.16)
    noise = torch.rand(1, 2**20, 1, generator=torch.Generator().manual_seed(0))
    phase = rotate(one, one, torch.zeros(1, 2), torch.zeros(1, 2), rate, 2 * noise)[2].item()
    assert abs(math.remainder(phase - (rate * 2 * noise).double().sum().item(), math.tau)) < 0.008  # float32's spacing


def test_state_spaces_folders(tmp_path):
    assert sum(x.numel() for x in plan_model("mamba3-siso-187m").model.parameters()) == 186_849_600
    model = tiny("mamba3")
    model.save_pretrained(tmp_path / "ours")
    convert(["--model", tmp_path / "ours", "--format", "state-spaces", "--output-dir", theirs := tmp_path / "theirs"])
    config, weights = json.loads((theirs / "config.json").read_text()), torch.load(theirs / "pytorch_model.bin")
    assert config["ssm_cfg"]["layer"] == "Mamba3" and "backbone.embedding.weight" in weights
    assert {key.split(".", 3)[3] for key in weights if ".layers.0." in key} == {
        *("norm.weight", "norm2.weight", "mlp.fc1.weight", "mlp.fc2.weight", "mixer.in_proj.weight", "mixer.dt_bias"),
        *(
            "mixer.B_norm.weight",
            "mixer.C_norm.weight",
            "mixer.B_bias",
            "mixer.C_bias",
            "mixer.D",
            "mixer.out_proj.weight",
        ),
    }
    loaded, x, ids = load_model(theirs), torch.randn(3, 32), torch.arange(20)[None]
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits)
    value, gate = (x @ weights["backbone.layers.0.mlp.fc1.weight"].T).chunk(2, -1)
    torch.testing.assert_close(
        loaded.blocks()[0].mlp(x), (value * F.silu(gate)) @ weights["backbone.layers.0.mlp.fc2.weight"].T
    )
    (theirs / "config.json").write_text(
        json.dumps(config | {"ssm_cfg": {"layer": "Mamba3", "is_mimo": True, "mimo_rank": 4}})
    )
    with pytest.raises(ValueError, match="MIMO"):
        load_model(theirs)


def test_four_exact_windows_give_the_gradient_of_one_pass():
    model = tiny("hybrid-window", layers=["mamba3", "gated_delta", "window"]).train()
    for name, weight in model.named_parameters():
        if name.endswith("dt_bias"):
            weight.data.fill_(-5)  # a fast decay would hide a lost gradient
    ids = torch.randint(200, (2, 65), generator=torch.Generator().manual_seed(0))
    expected = torch.autograd.grad(model(ids[:, :-1], targets=ids[:, 1:]).loss_sum, [*model.parameters()])
    backward_windows(model, ids[:, :-1], ids[:, 1:], 16)
    for (name, weight), gradient in zip(model.named_parameters(), expected, strict=True):
        assert_near(weight.grad, gradient, name)
