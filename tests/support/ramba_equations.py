"""RAMba and its NSA baseline as their equations read: one row, a token at a time, in float64, with none of our code."""

import math

import torch
import torch.nn.functional as F


class Weights:
    def __init__(self, tensors, prefix=""):
        self.tensors, self.prefix = tensors, prefix

    def __getitem__(self, name):
        return self.tensors[self.prefix + name]

    def under(self, name):
        return Weights(self.tensors, f"{self.prefix}{name}.")

    def linear(self, name, x):
        return x @ self[f"{name}.weight"].T + self.tensors.get(f"{self.prefix}{name}.bias", 0)

    def norm(self, name, x, eps=1e-6):
        return self[f"{name}.weight"] * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def rope(x, base):
    """x is (length, heads, size)."""
    half = x.shape[-1] // 2
    angle = torch.arange(len(x))[:, None, None] * base ** (-torch.arange(half).double() / half)
    a, b = x[..., :half], x[..., half:]
    return torch.cat((a * angle.cos() - b * angle.sin(), b * angle.cos() + a * angle.sin()), -1)


def mamba_piece(c, w, x, h):
    inner, width = c.num_heads * c.head_dim, c.n_groups * c.state_size
    z, xi, delta = w.linear("mixer.in_proj", w.norm("norm", x, 1e-5)).split([inner, inner + 2 * width, c.num_heads], -1)
    w = w.under("mixer")
    xi = F.pad(xi, (0, 0, c.conv_kernel - 1, 0))
    xi = sum(xi[j : j + len(x)] * w["conv1d.weight"][:, 0, j] for j in range(c.conv_kernel)) + w["conv1d.bias"]
    u, B, C = F.silu(xi).split([inner, width, width], -1)
    u = u.view(len(x), c.num_heads, -1)
    B, C = (m.view(len(x), c.n_groups, -1).repeat_interleave(c.num_heads // c.n_groups, 1) for m in (B, C))
    step, y = F.softplus(delta + w["dt_bias"]).clamp(*c.time_step_limit), []
    for t in range(len(x)):
        h = (-step[t] * w["A_log"].exp()).exp()[:, None, None] * h
        h = h + step[t, :, None, None] * u[t, :, :, None] * B[t, :, None, :]
        y.append((h * C[t, :, None, :]).sum(-1) + w["D"][:, None] * u[t])
    return x + w.linear("out_proj", w.norm("norm", torch.stack(y).flatten(1) * F.silu(z), 1e-5)), h


class Blocks:
    """Runs each Mamba block over independent pieces, from `starts[block][piece]`, and records the final states."""

    def __init__(self, config, piece=None, starts=None):
        self.config, self.piece, self.starts, self.ends = config, piece, starts, []

    def __call__(self, w, x):
        c, parts = self.config, x.split(self.piece or len(x))
        zero = torch.zeros(len(parts), c.num_heads, c.head_dim, c.state_size).double()
        starts = zero if self.starts is None else self.starts[len(self.ends)]
        outputs, ends = zip(*(mamba_piece(c, w, part, h) for part, h in zip(parts, starts, strict=True)), strict=True)
        self.ends.append(torch.stack(ends))
        return torch.cat(outputs)


def encode(c, w, x):
    size, cls = c.hidden_size // c.num_attention_heads, c.encoder_layers and c.enable_enc_cls
    x = torch.cat((x, w["cls_emb"][0])) if cls else x
    x = w.norm("enc_prenorm", x) if c.enc_prenorm else x
    for layer in (w.under(f"encoder.layers.{j}") for j in range(c.encoder_layers)):
        a, normed = layer.under("self_attn"), layer.norm("input_layernorm", x)
        q, k, v = (a.linear(f"{name}_proj", normed).view(len(x), -1, size) for name in "qkv")
        q, k = rope(a.norm("q_norm", q), 1e4), rope(a.norm("k_norm", k), 1e4)
        k, v = (m.repeat_interleave(q.shape[1] // m.shape[1], 1) for m in (k, v))
        shares = (torch.einsum("thd,shd->hts", q, k) / math.sqrt(size)).softmax(-1)
        x = x + a.linear("o_proj", torch.einsum("hts,shd->thd", shares, v).flatten(1))
        mlp, normed = layer.under("mlp"), layer.norm("post_attention_layernorm", x)
        x = x + mlp.linear("down_proj", F.silu(mlp.linear("gate_proj", normed)) * mlp.linear("up_proj", normed))
    e = w.norm("encoder.norm" if c.encoder_layers else "norm", x)
    k, v = (w.linear(name, e[: c.chunk_size]).view(c.chunk_size, -1, size) for name in ("proj_k", "proj_v"))
    return w.linear("lmk_ln", e[-1] if cls else e.mean(0)), w.norm("k_rmsnorm", k) if c.enable_qk_norm else k, v


def select(c, w, x, t, head, chunks):
    """[(chunk, weight)] of token t, whose stream is x."""
    parts, head = (1, 0) if c.singlehead_retrieval else (c.num_kv_heads, head)
    p, scores = w.linear("ln", w.norm("pre_norm", x)).view(parts, -1)[head], {}
    p = w.norm("lmk_q_norm", p) if c.enable_lmk_norm else p
    for n, (landmark, _, _) in enumerate(chunks):
        if n * c.chunk_size <= t - c.sliding_window if c.mask_slide_window else (n + 1) * c.chunk_size <= t:
            landmark = landmark.view(parts, -1)[head]
            scores[n] = p @ (w.norm("lmk_k_norm", landmark) if c.enable_lmk_norm else landmark) / math.sqrt(len(p))
    chosen = sorted(sorted(scores, key=lambda n: -scores[n].item())[: c.chunk_topk], reverse=True)
    if not chosen:
        return []
    s = torch.stack([scores[n] for n in chosen])
    if c.enable_softmax:
        weights = (s + (w["pos_decay"] * torch.arange(len(s)) if c.enable_pos_decay else 0)).softmax(0)
    else:
        weights = [s[k].sigmoid() * (1 - s[:k].sigmoid()).prod() for k in range(len(s))]
    return list(zip(chosen, weights, strict=True))


def retrieve(c, w, x, chunks, selections):
    q = w.linear("q_proj", w.norm("pre_norm", x)).view(
        len(x), c.num_kv_heads, -1, c.hidden_size // c.num_attention_heads
    )
    q = w.norm("q_norm", q) if c.enable_qk_norm else q
    output = torch.zeros_like(q)
    for (t, head), selection in selections.items():
        for n, weight in selection:
            _, k, v = chunks[n]
            a = (q[t, head] @ k[:, head].T / math.sqrt(q.shape[-1])).exp()
            output[t, head] += weight * (a @ v[:, head]) / (c.enable_softmax1 + a.sum(-1, keepdim=True))
    return x + w.linear("o_proj", output.flatten(1))


def ramba(c, layers, x, block):
    for _ in range(c.num_lower_layers):
        x = block(next(layers), x)
    w = next(layers)
    chunks = [encode(c, w, part) for part in x.split(c.chunk_size) if len(part) == c.chunk_size]
    for _ in range(c.num_upper_groups):
        w = next(layers)
        selections = {(t, g): select(c, w, x[t], t, g, chunks) for t in range(len(x)) for g in range(c.num_kv_heads)}
        for _ in range(c.num_upper_layers // c.num_upper_groups // c.num_mamba_per_gca):
            x = retrieve(c, next(layers), x, chunks, selections)
            for _ in range(c.num_mamba_per_gca):
                x = block(next(layers), x)
    return x


def sparse(c, w, x):
    size, S, normed = c.hidden_size // c.num_attention_heads, c.chunk_size, w.norm("pre_norm", x, 1e-5)
    q, k, v = (w.linear(f"{name}_proj", normed).view(len(x), -1, size) for name in "qkv")
    q = rope(q, c.rotary_emb_base).view(len(x), c.num_kv_heads, -1, size) / math.sqrt(size)
    k, gates = rope(k, c.rotary_emb_base), w.linear("g_proj", normed).sigmoid().view(*q.shape[:3], 3)
    output = torch.zeros_like(q)
    for t in range(len(x)):
        for g in range(c.num_kv_heads):
            keys, values = (m[: (t + 1) // S * S, g].view(-1, S, size).mean(1) for m in (k, v))
            shares = (q[t, g] @ keys.T).softmax(-1)
            blocks = sorted(range(t // S), key=lambda n: -shares[:, n].sum().item())[: c.chunk_topk - 1]
            seen = [s for s in range(t + 1) if s // S in (*blocks, t // S)]
            output[t, g] = gates[t, g, :, 1:2] * ((q[t, g] @ k[seen, g].T).softmax(-1) @ v[seen, g])
            output[t, g] += (not c.slc_only) * gates[t, g, :, :1] * (shares @ values)
    return x + w.linear("o_proj", output.flatten(1))


def window(c, w, x):
    heads, size = c.num_attention_heads, c.hidden_size // c.num_attention_heads
    projected = w.linear("in_proj", w.norm("norm", x, 1e-5)).view(len(x), -1, size)
    q, k, v = projected.split([heads, c.num_kv_heads, c.num_kv_heads], 1)
    if c.enable_rope:
        q, k = rope(q, c.rotary_emb_base), rope(k, c.rotary_emb_base)
    k, v = (m.repeat_interleave(heads // c.num_kv_heads, 1) for m in (k, v))
    back = torch.arange(len(x))[:, None] - torch.arange(len(x))
    slopes = (not c.enable_rope) * 2 ** (-8 * torch.arange(1, heads + 1).double() / heads)
    scores = torch.einsum("thd,shd->hts", q, k) / math.sqrt(size) - slopes[:, None, None] * back
    shares = scores.masked_fill((back < 0) | (back > c.sliding_window), -math.inf).softmax(-1)
    return x + w.linear("o_proj", torch.einsum("hts,shd->thd", shares, v).flatten(1))


def mamba_nsa(c, layers, x, block):
    for number in range(1, c.num_hidden_layers + 1):
        x = sparse(c, next(layers), x) if number in c.nsa_layers else x
        x = window(c, next(layers), x) if number in c.sw_layers else x
        x = block(next(layers), x)
    return x


def logits(family, config, tensors, ids, block=None):
    w = Weights(tensors, "backbone.")
    layers = (w.under(f"layers.{i}") for i in range(1000))
    run = {"ramba": ramba, "mamba_nsa": mamba_nsa}[family]
    x = run(config, layers, w["embeddings.weight"][ids], block or Blocks(config))
    return w.norm("norm_f", x, 1e-5) @ tensors.get("lm_head.weight", w["embeddings.weight"]).T
