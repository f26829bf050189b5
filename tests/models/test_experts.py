"""Mixtures of experts, MLPs of the user's own, and what layers report."""

from pathlib import Path

import pytest
import torch
from torch import nn

from longzoo import load_model
from longzoo.models import contract
from longzoo.models.contract import check_mlp, check_model, mlp_model
from longzoo.models.errors import ModelError
from longzoo.models.layers import Context, ExpertLinear, register_mlp
from longzoo.models.loading import plan_model
from longzoo.tools import check
from longzoo.tools.checking.speed import why_decoded_in_python
from longzoo.utils.bptt import backward_windows

IDS = torch.randint(256, (2, 24), generator=torch.Generator().manual_seed(0))
SIGMOID = dict(router="sigmoid", activation="relu2", groups=4, active_groups=2, shared_width=8, shared_gate=True)
EXAMPLE = Path(__file__).parents[2] / "examples" / "sparse_mlp.py"


@register_mlp("test_own_experts")
class OwnExperts(nn.Module):
    """Its probe learns from its own loss alone."""

    def __init__(self, d_model, width, flaw=None):
        super().__init__()
        self.router, self.probe, self.flaw = nn.Linear(d_model, 4), nn.Linear(d_model, 1), flaw
        self.up, self.down = ExpertLinear(4, 2, d_model, width), ExpertLinear(4, 2, width, d_model)

    def forward(self, x, context):
        scores = self.router(x)
        if self.flaw == "tie":  # two experts score the same, but for noise of rounding's size that varies by call
            noise = torch.finfo(x.dtype).eps * (-1) ** x.shape[1]
            scores = torch.stack([scores[..., 0] * 0 + each for each in (2, 1 + noise, 1 + 1e-9, 0)], -1) + 0 * scores
        if self.flaw == "mixing":
            x = x + x.mean(1, keepdim=True)
        gates, chosen = scores.topk(2)
        y = self.down(self.up(x[:, :, None], chosen).tanh() * gates.softmax(-1)[..., None], chosen, summed=True)
        error = self.probe(x)[..., 0].square()
        context.add_loss("probe", {"scalar": error.mean(), "batch": error * error.mean()}.get(self.flaw, error))
        return y


def experts(**options):
    torch.manual_seed(0)
    return load_model("hybrid-tiny", d_model=32, n_layer=2, mlp_width=16, mlp="experts", mlp_options=options)


@pytest.mark.parametrize(
    ("name", "options"), [("experts", {}), ("experts", SIGMOID | {"balance": "loss"}), ("test_own_experts", {})]
)
def test_the_contract_holds_and_decoding_is_derived(name, options):
    model = mlp_model(name, **options)
    assert check_model(model) == {} and why_decoded_in_python(model) is None


def test_the_command_checks_the_example(capsys):
    check.main(["--import", str(EXAMPLE), "--mlp", "sparse", "--set", "mlp_options.penalty=0.5"])
    out = capsys.readouterr().out
    assert out.count("ok  ") == len(contract.CHECKS) and "beside swiglu" in out and "in Python" not in out


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("mixing", "pieces: a row read in pieces"),
        ("batch", "reports: probe depends on how the batch is divided"),
        ("scalar", r"test_experts.py:\d+: context.add_loss\('probe', values\) takes .* got shape \(\)"),
    ],
)
def test_check_finds_a_flaw(flaw, message):
    with pytest.raises(AssertionError, match=message):
        check_mlp("test_own_experts", flaw=flaw)


def test_check_tells_a_near_tie_from_a_fault(monkeypatch):
    model = mlp_model("test_own_experts", flaw="tie")
    assert check_model(model, "pieces") == {}
    monkeypatch.setattr("longzoo.models.near_ties.CLOSE", -1)
    with pytest.raises(AssertionError, match="pieces"):
        check_model(model, "pieces")


def test_padding_takes_no_share_and_an_idle_expert_has_a_gradient_of_zero():
    model = experts(experts=64)
    output = model(IDS, targets=IDS, mask=torch.arange(24).expand(2, -1) < 5)
    output.loss.backward()
    load, gradient = output.reports.counts["load/0"], model.blocks()[0].mlp.up_proj.weight.grad
    assert load.sum() == 2 * 5 * 2 and torch.equal(gradient.flatten(1).any(1), load > 0)


def test_the_router_stays_in_float32_under_autocast():
    router, x = experts(experts=64).blocks()[0].mlp.router, torch.randn(4, 256, 32)
    with torch.autocast("cpu", torch.bfloat16):
        narrow = router(x, Context())
    torch.testing.assert_close(narrow, router(x, Context()), rtol=0, atol=0)
    assert load_model("nemotron-h-tiny", "bfloat16").blocks()[1].mlp.router.bias.dtype == torch.float32


def test_flops_count_the_active_experts():
    dense = plan_model("hybrid-tiny", mlp_width=4 * 64)
    sparse = plan_model("hybrid-tiny", mlp_width=64, mlp="experts", mlp_options={"experts": 32, "active": 4})
    assert sparse.flops_per_token(100) - dense.flops_per_token(100) == 4 * 6 * 128 * 32  # the routers
    assert not sparse.model.flops_estimated and mlp_model("test_own_experts").flops_estimated
    assert sparse.model.role("backbone.layers.0.mlp.up_proj.weight") == "matrix"


def test_backward_windows_includes_the_layers_losses():
    model = mlp_model("test_own_experts")
    output = model(IDS, targets=IDS)
    wanted = torch.autograd.grad(output.loss_sum + output.reports.losses["probe"], list(model.parameters()))
    backward_windows(model, IDS, IDS, window=7)
    torch.testing.assert_close([x.grad for x in model.parameters()], list(wanted), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"experts": 2, "active": 3}, r"active \(3\) exceeds the 2 experts"),
        ({"experts": 0}, "experts must be positive"),
        ({"experts": 10**9}, "experts must be at most"),
        ({"router": "hash"}, "'router' must be"),
        ({"groups": 3}, "groups .* must divide experts"),
        ({"shared_gate": True}, "needs a shared expert"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ModelError, match=message):
        experts(**options)
