"""The layers of the papers, a token at a time in float64, from a mixer's weights `w` and its input `x` (length, width).

None of this calls longzoo. Transitions are written as whole matrices, gates have no stabiliser, and TTT's gradient
comes from autograd.
"""

import math

import torch
import torch.nn.functional as F


def conv(x, taps, bias=0):
    padded = F.pad(x, (0, 0, taps.shape[-1] - 1, 0))
    return sum(taps[:, 0, lag] * padded[lag : lag + len(x)] for lag in range(taps.shape[-1])) + bias


def heads(x, count):
    return x.reshape(len(x), count, -1)


def unit(x, eps=1e-6):
    return x / (x.square().sum(-1, keepdim=True) + eps).sqrt()


def rms(x):
    return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def standard(x, eps):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + eps).sqrt()


def outer(a, b):
    return a[..., :, None] * b[..., None, :]


def read(q, transitions, writes):
    """(length, heads, V): Sᵀq at each token, where S = transition·S + write."""
    S, outputs = torch.zeros_like(writes[0]), []
    for query, transition, write in zip(q, transitions, writes, strict=True):
        S = transition @ S + write
        outputs.append((query[:, None] @ S)[:, 0])
    return torch.stack(outputs)


def maps(w, x):
    """The function that applies the named linear maps to x, in turn."""

    def apply(*names, to=x):
        for name in names:
            to = to @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)
        return to

    return apply


def gla(w, x, H):
    of = maps(w, x)
    q, k, v = (heads(of(f"{name}_proj"), H) for name in "qkv")
    alpha = heads((of("decay_down", "decay_up") + w["decay_bias"]).sigmoid() ** (1 / 16), H)
    o = read(q / math.sqrt(q.shape[-1]), alpha.diag_embed(), outer(k, v))
    return of("out_proj", to=(rms(o) * w["norm.weight"]).flatten(1) * F.silu(of("gate_proj")))


def kda(w, x, H, max_beta=1):
    of = maps(w, x)
    q, k, v = (heads(part, H) for part in F.silu(conv(of("qkv_proj"), w["conv.weight"])).chunk(3, -1))
    q, k, K = unit(q), unit(k), q.shape[-1]
    alpha = (-w["A_log"].exp()[:, None] * heads(F.softplus(of("decay_down", "decay_up") + w["dt_bias"]), H)).exp()
    beta = max_beta * of("beta_proj").sigmoid()[..., None, None]
    o = read(q / math.sqrt(K), (torch.eye(K) - beta * outer(k, k)) @ alpha.diag_embed(), beta * outer(k, v))
    return of("out_proj", to=(rms(o) * w["norm.weight"]).flatten(1) * of("gate_down", "gate_up").sigmoid())


def delta_product(w, x, H, steps=2, max_beta=2):
    of = maps(w, x)
    q, *rest = heads(F.silu(conv(of("qkv_proj"), w["conv.weight"])), H).chunk(1 + 2 * steps, -1)
    K, betas = q.shape[-1], max_beta * heads(of("beta_proj"), H).sigmoid()[..., None, None]
    alpha = (-w["A_log"].exp() * F.softplus(of("decay_proj") + w["dt_bias"])).exp()
    transition, write = alpha[..., None, None] * torch.eye(K), x.new_zeros(K, K)
    for k, v, beta in zip(map(unit, rest[:steps]), rest[steps:], betas.unbind(2), strict=True):
        householder = torch.eye(K) - beta * outer(k, k)
        transition, write = householder @ transition, householder @ write + beta * outer(k, v)
    o = read(unit(q) / math.sqrt(K), transition, write)
    return of("out_proj", to=(rms(o) * w["norm.weight"]).flatten(1) * F.silu(of("gate_proj")))


def rwkv7(w, x, H):
    of, before = maps(w, x), F.pad(x, (0, 0, 1, -1))
    xr, xk, xv, xw, xa, xg = (torch.lerp(x, before, share) for share in w["blends"])
    r, k, v = of("r_proj", to=xr), of("k_proj", to=xk), of("v_proj", to=xv)
    d = w["w_bias"] + of("w_proj.up", to=of("w_proj.down", to=xw).tanh())
    decay = heads((-(-F.softplus(-d) - 0.5).exp()).exp(), H)  # as the authors' program spells it
    a = (w["a_bias"] + of("a_proj.down", "a_proj.up", to=xa)).sigmoid()
    g = of("g_proj.up", to=of("g_proj.down", to=xg).sigmoid())
    kappa = F.normalize(heads(k * w["removal"], H), dim=-1)
    k = k * torch.lerp(torch.ones_like(a), a, w["replacement"])
    r, k, v, a = (heads(part, H) for part in (r, k, v, a))
    o = read(r, decay.diag_embed() - outer(a * kappa, kappa), outer(k, v))
    bonus = (r * w["bonus"].view(H, -1) * k).sum(-1, keepdim=True) * v
    y = standard(o, 1e-5 * o.shape[-1]).flatten(1) * w["norm.weight"] + w["norm.bias"] + bonus.flatten(1)
    return of("out_proj", to=y * g)


def mlstm(w, x, H):
    """The paper's parallel form: attention whose scores decay."""
    of = maps(w, x)
    q, k, v = (heads(of(f"{name}_proj"), H).transpose(0, 1) for name in "qkv")
    i, f = (15 * ((of(f"{name}_proj") + w[f"{name}_bias"]).T / 15).tanh() for name in ("input", "forget"))
    kept = F.logsigmoid(f).cumsum(1)
    scores = (q @ k.mT / math.sqrt(q.shape[-1]) * (kept[:, :, None] - kept[:, None] + i[:, None]).exp()).tril()
    h = (scores @ v / scores.sum(-1, keepdim=True).abs().clamp(min=1)).transpose(0, 1)
    return of("out_proj", to=standard(h, 1e-6).flatten(1) * w["norm.weight"] * of("gate_proj").sigmoid())


def slstm(w, x, H):
    smoothed, x = heads(F.silu(conv(x, w["conv.weight"], w["conv.bias"])), H), heads(x, H)
    W, h, c, n, outputs = w["W"].view_as(w["R"]), torch.zeros_like(x[0]), 0, 0, []
    for inputs in torch.stack((smoothed, smoothed, x, x), 2):
        i, f, z, o = ((W @ inputs[..., None] + w["R"].mT @ h[:, None, :, None])[..., 0] + w["bias"]).unbind(1)
        c, n = f.sigmoid() * c + i.exp() * z.tanh(), f.sigmoid() * n + i.exp()
        outputs.append(h := o.sigmoid() * c / n)
    return standard(torch.stack(outputs), 1e-5).flatten(1) * w["norm.weight"]


def ttt_linear(w, x, H, learning_rate=1):
    of = maps(w, x)
    q, k = conv(of("qk_proj").repeat(1, 2), w["conv.weight"], w["conv.bias"]).chunk(2, -1)
    q, k, v = (heads(part, H) for part in (q, k, of("v_proj")))
    W, b, outputs = w["W0"], w["b0"], []

    def f(u, W, b):
        return u + standard((u[:, None] @ W)[:, 0] + b, 1e-6) * w["gain"] + w["shift"]

    for t, eta in enumerate(learning_rate * of("eta_proj").sigmoid() / q.shape[-1]):
        W, b = W.clone(), b.clone()  # so that the gradient is that of this token's loss alone
        dW, db = torch.autograd.grad((f(k[t], W, b) - v[t]).square().sum() / 2, (W, b), create_graph=True)
        W, b = W - eta[:, None, None] * dW, b - eta[:, None] * db
        outputs.append(f(q[t], W, b).flatten())
    y = standard(torch.stack(outputs), 1e-6) * w["norm.weight"] + w["norm.bias"]
    return of("out_proj", to=y * F.gelu(of("gate_proj"), approximate="tanh"))


def short_conv(w, x, H):
    of = maps(w, x)
    B, C, u = of("in_proj").chunk(3, -1)
    return of("out_proj", to=C * conv(B * u, w["conv.weight"], w.get("conv.bias", 0)))
