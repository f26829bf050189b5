"""Softmax attention, beside torch's SDPA on its own layout."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from ....kernels.attention import span_attention
from .. import Case, Entrant, Setup, Work, benchmark, forward_backward

HEADS = 4
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # of (batch, heads, length, d)


@benchmark("kernels", lengths=(16384,), sweep=(1024, 4096, 16384, 65536))
def causal_attention(setup: Setup) -> Case:
    """Causal attention, forward and backward."""
    return _case(setup, 1, setup.length, {"SDPA": partial(F.scaled_dot_product_attention, is_causal=True)})


@benchmark("kernels", lengths=(4096,), sweep=(1024, 4096, 16384))
def window_attention(setup: Setup) -> Case:
    """Attention in a sliding window, forward and backward."""
    window = setup.pick(128, smoke=8)
    rivals = {f"SDPA, blocks of {block}": _in_blocks(setup, window, block) for block in (window // 2, window)}
    mask = _bias(torch.arange(setup.length)[:, None], torch.arange(setup.length), window, setup)
    return _case(setup, 4, window, {"SDPA, masked": partial(F.scaled_dot_product_attention, attn_mask=mask), **rivals})


def _case(setup: Setup, rows: int, window: int, rivals: dict[str, Attend]) -> Case:
    d = setup.pick(64, smoke=16)
    q, k, v, upstream = (setup.randn(rows, setup.length, HEADS, d, grad=True) for _ in range(4))
    stop = torch.arange(1, setup.length + 1, device=setup.device).expand(rows, -1)
    first = (stop - window).clamp(min=0)

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return span_attention(q, k, v, first, stop)[0]

    def heads_first(attend: Attend) -> Work:
        *inputs, gradient = (x.detach().transpose(1, 2).contiguous().requires_grad_() for x in (q, k, v, upstream))
        run = forward_backward(attend, *inputs, upstream=gradient)
        return Work(run, arrange=lambda results: [x.transpose(1, 2) for x in results])

    reach = f", window {window}" if window < setup.length else ""
    return Case(
        shape=f"{rows} × {setup.length:,} × {HEADS} heads of {d}{reach}",
        tokens=rows * setup.length,
        flops=12 * HEADS * d * int((stop - first).sum()),  # two matmuls forward and four backward, on the keys seen
        ours=Entrant("longzoo", lambda: forward_backward(ours, q, k, v, upstream=upstream)),
        rivals=[Entrant(name, partial(heads_first, attend)) for name, attend in rivals.items()],
    )


def _in_blocks(setup: Setup, window: int, block: int) -> Attend:
    """One call in which each block of queries has only the keys that it can reach. SDPA skips nothing under a mask."""
    blocks, behind, extra = -(-setup.length // block), window // block, -setup.length % block
    starts = block * torch.arange(blocks)[:, None, None]
    mask = _bias(starts + torch.arange(block)[:, None], starts + torch.arange(-window, block), window, setup)[None]

    def cut(x: Tensor, before: int = 0) -> Tensor:
        padded = F.pad(x, (0, 0, before, extra)) if before or extra else x
        return padded.reshape(len(x) * HEADS, -1, block, x.shape[3])

    def reachable(x: Tensor) -> Tensor:
        x = cut(x, window)
        return torch.cat([x[:, shift : shift + blocks] for shift in range(behind + 1)], 2)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = F.scaled_dot_product_attention(cut(q), reachable(k), reachable(v), mask)
        out = out.reshape(*q.shape[:2], -1, q.shape[3])
        return out[:, :, : setup.length] if extra else out

    return attend


def _bias(queries: Tensor, keys: Tensor, window: int, setup: Setup) -> Tensor:
    """From positions. SDPA would turn a mask of booleans into this on every call."""
    seen = (keys >= 0) & (keys <= queries) & (keys > queries - window)
    return torch.where(seen, 0, -torch.inf).to(setup.device, setup.dtype)
