"""flash-attn, for rows that are one document each. Its way to pack documents needs their number on the host.

Spans are tensors, from which no window can be read without waiting for the GPU. So the peer is not reached through
`span_attention`, but by the attention layer, which knows its window.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..runtime.peers import LONGEST_GRID_AXIS, Form, Peer, by_peer
from ..runtime.selfcheck import Draw
from .op import span_attention

WIDEST_HEAD = 256


def _form(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int | None, slopes: Tensor | None, scale: float | None
) -> Form | None:
    """q: (batch, queries, heads, d), the last tokens. k, v: (batch, keys, groups, d). `window` is the most distance."""
    (batch, queries, heads, d), (keys, groups) = q.shape, k.shape[1:3]
    fits = queries > 1 and d == v.shape[3] <= WIDEST_HEAD and batch <= LONGEST_GRID_AXIS
    is_masked = window is not None or slopes is not None or (causal and queries < keys)
    return Form((heads, groups, d), is_masked) if fits else None


def _run(
    kernel: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int | None,
    slopes: Tensor | None, scale: float | None,
) -> tuple[Tensor]:  # fmt: skip
    reach = (-1, -1) if window is None else (window, 0 if causal else window)
    slopes = None if slopes is None else slopes.detach().float().contiguous()
    k, v = k.to(q.dtype), v.to(q.dtype)
    return (kernel(q, k, v, softmax_scale=scale, causal=causal, window_size=reach, alibi_slopes=slopes),)


def _causal_attention(q: Tensor, k: Tensor, v: Tensor, window: int | None, backend: str) -> Tensor:
    """With a window there is ALiBi too. Without one, what the peer replaces on a GPU is torch's SDPA."""
    (batch, queries, heads, _), keys, device = q.shape, k.shape[1], q.device
    slopes = None if window is None else torch.linspace(0.1, 0.01, heads, device=device)
    if results := by_peer("attention", backend, q, k, v, True, window, slopes, None):
        return results[0]
    if window is None and backend != "reference":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
    ranks = torch.arange(keys, device=device).expand(batch, -1)
    own = ranks[:, -queries:]
    return span_attention(q, k, v, own - (window or keys), own + 1, ranks=ranks, slopes=slopes, backend=backend)[0]


def _arguments(draw: Draw, batch: int, length: int, form: Form) -> dict[str, Any]:
    heads, groups, d = form.widths
    window = length // 4 if form.masked else None
    keys = {name: draw.activation(batch, length + (window or 0), groups, d) for name in "kv"}
    return {"q": draw.activation(batch, length, heads, d), **keys, "window": window}


PEER = Peer(
    package="flash-attn",
    kernel="flash_attn:flash_attn_func",
    dtypes=(torch.bfloat16, torch.float16),
    form=_form,
    run=_run,
    function=_causal_attention,
    arguments=_arguments,
    forms=[Form((16, 4, 128), masked) for masked in (False, True)],
    length=150,
)
