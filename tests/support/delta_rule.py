"""The gated delta rule a step at a time, and inputs for it, the hard ones included."""

import torch
import torch.nn.functional as F

OPTIONAL = ("initial_state", "reset", "mask")
PER_STEP = ("q", "k", "v", "log_decay", "beta", "reset", "mask")


def recurrence(q, k, v, log_decay, beta, scale=None, initial_state=None, reset=None, mask=None):
    batch, _, heads, V = v.shape
    q, k = (x.repeat_interleave(heads // x.shape[2], 2)[..., None] for x in (q, k))
    S, outputs = v.new_zeros(batch, heads, k.shape[3], V) if initial_state is None else initial_state, []
    steps = zip(*(x.unbind(1) for x in (q, k, v[..., None, :], log_decay.exp(), beta)), strict=True)
    for t, (query, key, value, decay, strength) in enumerate(steps):
        new = decay[..., None, None] * (S if reset is None else S * ~reset[:, t, None, None, None])
        new = new + strength[..., None, None] * key * (value - key.mT @ new)
        S = new if mask is None else torch.where(mask[:, t, None, None, None], new, S)
        outputs.append((query * S).sum(-2) * (1 if mask is None else mask[:, t, None, None]))
    return torch.stack(outputs, 1) * (q.shape[3] ** -0.5 if scale is None else scale), S


def make(batch=2, length=70, key_heads=2, heads=4, K=5, V=9, present=OPTIONAL, dtype=torch.float32):
    """Decays are slow, so that a fault in the state shows, and β reaches 2."""
    torch.manual_seed(0)
    q, k = F.normalize(torch.randn(2, batch, length, key_heads, K), dim=-1).to(dtype)
    tensors = {
        "q": q,
        "k": k,
        "v": torch.randn(batch, length, heads, V).to(dtype),
        "log_decay": -torch.rand(batch, length, heads) / 20,
        "beta": 2 * torch.rand(batch, length, heads),
        "initial_state": torch.randn(batch, heads, K, V),
        "reset": torch.rand(batch, length) < 0.015,
        "mask": torch.rand(batch, length) < 0.9,
    }
    return {name: tensor for name, tensor in tensors.items() if name in present or name not in OPTIONAL}


def hard(kind, length=130, dtype=torch.float32):
    """One row on which a careless chunked form fails."""
    tensors = make(1, length, 1, 2, 16, 8, ["initial_state"], dtype)
    k, log_decay, beta = (tensors[name] for name in ("k", "log_decay", "beta"))
    if "no decay" in kind:
        log_decay.zero_()
    if "equal keys" in kind:  # a series for the inverse is off by 1e9 here
        k.copy_(k[:, :1].clone())
        beta.fill_(0.9)
    if "close keys" in kind:
        k.copy_(F.normalize(k[:, :1] + 0.05 * k, dim=-1))
    if "reflections" in kind:
        beta.fill_(2)
    if "fast decay" in kind:  # exp(−s) overflows within a few steps
        log_decay.sub_(30)
    if "huge decays among small ones" in kind:  # a running sum forgets the small ones
        log_decay[:, 3::19] = -1e6
        log_decay[:, 40] = -torch.inf
    return tensors


HARD = [
    "no decay",
    "equal keys, no decay",
    "close keys, no decay",
    "close keys, reflections, no decay",
    "fast decay",
    "huge decays among small ones",
]


def in_pieces(rule, sizes):
    """`rule` on consecutive pieces of these lengths."""

    def run(initial_state, **arguments):
        outputs, start = [], 0
        for size in sizes:
            piece = {name: x[:, start : start + size] if name in PER_STEP else x for name, x in arguments.items()}
            o, initial_state = rule(**piece, initial_state=initial_state)
            outputs.append(o)
            start += size
        return torch.cat(outputs, 1), initial_state

    return run
