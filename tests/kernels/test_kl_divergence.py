"""The KL that is fused with both heads, against whole logits in float64."""

import pytest
import torch
import torch.nn.functional as F

from longzoo.kernels.cross_entropy import head, linear_kl_divergence


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("classes", "gain"), [(1, 1), (37, 1), (5003, 1), (5003, 12)])
def test_value_and_gradients(backend, reduction, classes, gain, monkeypatch):
    monkeypatch.setattr(head, "block_rows", lambda *_: 16)
    torch.manual_seed(0)
    hidden, weight = torch.randn(3, 15, 24).requires_grad_(), (gain * torch.randn(classes, 24) / 5).requires_grad_()
    teacher, mask = (torch.randn(3, 15, 10), gain * torch.randn(classes, 10) / 3), torch.rand(3, 15) < 0.8
    found = linear_kl_divergence(hidden, weight, *teacher, mask=mask, reduction=reduction, backend=backend)

    log_p, log_q = (F.linear(x.double(), w.double()).log_softmax(-1) for x, w in (teacher, (hidden, weight)))
    each = F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1) * mask
    wanted, upstream = (
        {"none": each, "sum": each.sum(), "mean": each.sum() / mask.sum()}[reduction],
        torch.rand_like(found),
    )
    results = ((y, *torch.autograd.grad(y, (hidden, weight), upstream.to(y))) for y in (found, wanted))
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).abs().max() <= 1e-5 * expected.abs().max() + 1e-7


def test_a_teacher_of_other_classes_is_refused():
    with pytest.raises(ValueError, match="teacher_weight"):
        linear_kl_divergence(torch.ones(2, 4), torch.ones(9, 4), torch.ones(2, 3), torch.ones(8, 3))
