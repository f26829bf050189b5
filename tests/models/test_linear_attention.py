"""The linear form against its equations, on each of its routes."""

import pytest
import torch
import torch.nn.functional as F
from steps import loop
from torch.utils._python_dispatch import TorchDispatchMode

from longzoo.models.layers import Context, linear_attention
from longzoo.models.layers.split import Split
from longzoo.models.simulated_ranks import on_ranks


def equations(state, q, k, v, log_decay, erase):
    S = torch.diag(log_decay.exp().expand(len(q))) @ state[0]
    S = S + torch.outer(k, v - S.T @ erase)
    return (S.T @ q,), (S,)


class Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names = getattr(self, "names", []) + [op.overloadpacket.__name__] * (op.namespace == "longzoo")
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("per_channel", "erases", "length", "kernel"),
    [
        (False, None, 70, "ssd"),
        (False, "k", 70, "delta"),
        (False, "own", 70, "recurrence"),
        (True, None, 70, "recurrence"),
        (True, "own", 70, "recurrence"),
        (False, None, 1, "recurrence"),
    ],
)
def test_outputs_states_and_gradients(per_channel, erases, length, kernel):
    torch.manual_seed(0)
    q, k, erase = F.normalize(torch.randn(3, 2, length, 2, 12), dim=-1)
    v, S, log_decay = torch.randn(2, length, 2, 20), torch.randn(2, 2, 12, 20), -torch.rand(q.shape[: 3 + per_channel])
    reset, mask = torch.rand(2, length) < 0.05, torch.rand(2, length) > 0.2 * (length > 1)
    leaves = q, k, v, log_decay, S, erase = [x.clone().requires_grad_() for x in (q, k, v, log_decay, S, erase)]

    def hidden(x):
        return x.where(mask.view(2, length, *[1] * (x.dim() - 2)), torch.nan)

    with Kernels() as seen:
        key = hidden(k)
        given = {None: None, "k": key, "own": hidden(erase)}[erases]
        ours = linear_attention(hidden(q), key, hidden(v), hidden(log_decay), S, given, context=Context(reset, mask))
    tokens = [x.double() for x in (q, k, v, log_decay, {None: 0 * k, "k": k, "own": erase}[erases])]
    (o,), (final,) = loop(equations, [S.double()], tokens, {}, reset, mask)
    found, expected = (
        (a.float(), b.float(), *torch.autograd.grad(a.sin().sum() + b.cos().sum(), leaves, materialize_grads=True))
        for a, b in (ours, (o, final))
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert [name.removesuffix("_packed") for name in seen.names] == [kernel]


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("erases", [False, True])
@pytest.mark.parametrize("ranks", [2, 3])
def test_split_rows_equal_whole_ones(per_channel, erases, ranks):
    torch.manual_seed(0)
    q, k, erase = F.normalize(torch.randn(3, 2, 20, 2, 12), dim=-1)
    v, S, log_decay = torch.randn(2, 20, 2, 20), torch.randn(2, 2, 12, 20), -torch.rand(q.shape[: 3 + per_channel]) / 5
    reset = torch.stack((torch.arange(20) == 12, torch.zeros(20, dtype=torch.bool)))

    def run(group):
        split = group and Split(group, 20, reset)
        leaves = [x.clone().requires_grad_() for x in (q, k, v, log_decay, erase, S)]
        *tokens, own_erase, own_reset = (split.own(x) if split else x for x in (*leaves[:5], reset))
        o, final = linear_attention(*tokens, leaves[5], own_erase if erases else None, Context(own_reset, split=split))
        loss = o.sin().sum() + final.cos().sum() / (ranks if split else 1)
        return o, final, *torch.autograd.grad(loss, leaves, materialize_grads=True)

    outputs, finals, *gradients = zip(*on_ranks(ranks, run), strict=True)
    torch.testing.assert_close(
        (torch.cat(outputs, 1), finals[0], *map(sum, gradients)), run(None), rtol=1e-4, atol=1e-4
    )


def test_a_decay_that_would_overflow_a_chunked_form():
    q, k, v = (torch.ones(1, 64, 1, 4, requires_grad=True) for _ in range(3))
    o, S = linear_attention(q, k, v, torch.full((1, 64, 1, 4), -200.0), torch.ones(1, 1, 4, 4))
    assert (o == 4).all() and (S == 1).all() and (torch.autograd.grad(o.sum(), v)[0] == 4).all()


def test_a_wrong_shape_is_named():
    q, v = torch.zeros(1, 3, 2, 4), torch.zeros(1, 3, 2, 5)
    with pytest.raises(ValueError, match=r"S must have shape \(1, 2, 4, 5\), not \(1, 2, 5, 4\)"):
        linear_attention(q, q, v, q, torch.zeros(1, 2, 5, 4))
    with pytest.raises(ValueError, match=r"log_decay must have shape \(1, 3, 2, 4\)"):
        linear_attention(q, q, v, v, torch.zeros(1, 2, 4, 5))
