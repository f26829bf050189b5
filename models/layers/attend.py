"""Softmax attention with grouped heads, ALiBi, windows, packed documents and padding, by our kernels or by SDPA."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from ...kernels.attention import span_attention
from ...kernels.linear.op import narrow_matmul
from ...kernels.runtime.autocast import is_autocasting, matmul_dtype
from ...kernels.runtime.backend import choose_backend, runs_on_triton
from ...kernels.runtime.isolation import can_look, isolate
from ...kernels.runtime.registration import needs_grad
from .cache import PADDING, Timeline

MAX_BLOCK, MIN_BLOCK = 256, 16  # queries per block; each block gets an attention bias of its own
FEW_QUERIES = 48  # fewer would leave too many of the native kernel's lanes idle
BIAS_BUDGET = 1 << 24  # the most elements in one bias; blocks shrink to stay within it
MAX_HEAD_DIM = 256  # the largest that fits the GPU kernel's tiles
FEW_KEYS = 32  # with so few keys, the CPU kernel's backward is many times slower in 16 bits than in float32


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    """(batch, length, heads × head_dim) -> (batch, heads, length, head_dim)."""
    return torch.unflatten(x, -1, (x.shape[-1] // head_dim, head_dim)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    """(batch, heads, length, head_dim) -> (batch, length, heads × head_dim)."""
    return x.transpose(1, 2).flatten(2)


def alibi_slopes(heads: int, device: torch.device | None = None) -> Tensor:
    """2^(−8n / heads) for n = 1…heads, in float32."""
    return torch.exp2(torch.arange(1, heads + 1, dtype=torch.float32, device=device) * (-8 / heads))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    timeline: Timeline | None = None,
    *,
    causal: bool = True,
    window: int | None = None,
    slopes: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Attention of `q` (batch, heads, queries, head_dim) over `k`, `v` (batch, kv_heads, keys, head_dim).

    The queries belong to the last keys. A query sees the real keys of its own document, as `timeline` gives them,
    at most `window` positions away; head n's score falls by `slopes[n]` per position of distance. A padding query
    gives finite values that mean nothing. A bias exists for one block of queries at a time, in backward too.
    NaN in padding or in another document reaches no query.
    """
    queries, keys = q.shape[2], k.shape[2]
    if q.shape[1] % k.shape[1] or queries > keys or (timeline is not None and timeline.positions.shape[1] != keys):
        raise ValueError(f"queries {tuple(q.shape)} do not fit keys {tuple(k.shape)} and their timeline")
    if window is not None and window < 0:
        raise ValueError(f"window must not be negative, but is {window}")
    if q.numel() == 0:
        return q.new_empty(*q.shape[:3], v.shape[3])
    if timeline is not None and timeline.documents is None:
        timeline = None
    if window is not None and window >= keys - 1:
        window = None
    is_plain = timeline is None and window is None and slopes is None and (not causal or queries in (1, keys))
    if q.shape[3] == v.shape[3] and _prefers_kernel(q, is_plain):
        spans = find_spans(timeline, (len(q), keys), queries, causal, window, q.device)
        return attend_spans(q, k, v, spans, slopes, scale)[0]
    if is_plain:
        return _sdpa(q, k, v, None, scale, causal=causal and queries > 1)

    by_blocks = partial(_attend_blocks, timeline=timeline, causal=causal, window=window, slopes=slopes, scale=scale)
    if timeline is None or timeline.documents is None:
        return by_blocks(q, k, v)
    if can_look(q) and not needs_grad(q, k, v) and (y := by_blocks(q, k, v)).isfinite().all():
        return y  # no NaN has leaked, so decoding is spared the pass over its cache that `isolate` would make

    def run(k: Tensor, v: Tensor, q: Tensor, _: None) -> list[Tensor]:
        return [by_blocks(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)]

    tokens = [x.transpose(1, 2) for x in (k, v, q)]
    return isolate(run, tokens, None, *_reset_and_mask(timeline.documents), causal=causal)[0].transpose(1, 2)


def _prefers_kernel(q: Tensor, is_plain: bool) -> bool:
    """Whether to use our kernel. Calls that need no bias are left to SDPA on a GPU, or if ours would widen them."""
    if runs_on_triton("attention", q):
        return not is_plain and q.shape[3] <= MAX_HEAD_DIM
    if not q.is_cpu or q.dtype == torch.float64 or q.shape[2] < FEW_QUERIES:
        return False
    is_faster = not is_plain or matmul_dtype(q) == torch.float32 or narrow_matmul(matmul_dtype(q))
    return is_faster and choose_backend("attention", None, q) != "reference"


def _reset_and_mask(documents: Tensor) -> tuple[Tensor, Tensor]:
    """A timeline's document numbers as the `reset` and `mask` flags that kernels take. All are (batch, keys)."""
    latest = documents.cummax(1).values
    return pad(latest[:, 1:] != latest[:, :-1], (1, 0)), documents != PADDING


def _attend_blocks(
    q: Tensor, k: Tensor, v: Tensor, timeline: Timeline | None, causal: bool, window: int | None,
    slopes: Tensor | None, scale: float | None,
) -> Tensor:  # fmt: skip
    """The general case: SDPA on one block of queries at a time, with a bias that masks keys and adds ALiBi.

    A block reads only the keys that its window can reach. Backward recomputes each bias, so only one exists at a time.
    """
    queries, keys = q.shape[2], k.shape[2]
    reach = keys if window is None else window
    if window is not None and timeline is not None and timeline.documents is not None:
        reach += int((timeline.documents == PADDING).sum(1).max())  # padding inside a window does not count
    biases = (1 if timeline is None else q.shape[0]) * (1 if slopes is None else q.shape[1])
    block = max(MIN_BLOCK, min(MAX_BLOCK, BIAS_BUDGET // (biases * min(keys, reach + MAX_BLOCK))))

    def attend_block(q: Tensor, k: Tensor, v: Tensor, start: int) -> Tensor:
        rows = slice(start, start + q.shape[2])
        columns = slice(max(0, start - reach), rows.stop if causal else min(keys, rows.stop + reach))
        bias = _bias(rows, columns, timeline, causal, window, slopes, q.device)
        return _sdpa(q, k[:, :, columns], v[:, :, columns], bias, scale)

    if queries <= block:
        return attend_block(q, k, v, keys - queries)
    recompute = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    outputs = [
        checkpoint(attend_block, part, k, v, start, use_reentrant=False, preserve_rng_state=False)
        if recompute
        else attend_block(part, k, v, start)
        for part, start in zip(q.split(block, 2), range(keys - queries, keys, block), strict=True)
    ]
    return torch.cat([output.transpose(1, 2) for output in outputs], 1).transpose(1, 2)  # as merge_heads wants it


class Spans(NamedTuple):
    """Each query sees the real keys from `first` to before `stop`."""

    first: Tensor  # (batch, queries)
    stop: Tensor
    counts: Tensor  # (batch, keys): the real tokens up to and including each
    ranks: Tensor  # (batch, keys): one less, or −1 on padding
    flags: tuple[Tensor, Tensor] | None  # `reset` and `mask`, if the keys have several documents or any padding
    causal: bool


def find_spans(
    timeline: Timeline | None, shape: Sequence[int], queries: int, causal: bool, window: int | None,
    device: torch.device,
) -> Spans:  # fmt: skip
    """For the last `queries` of (batch, keys).

    Document numbers and counts of real tokens never fall along a row, so a binary search finds the bounds of a query's
    document and of its window. That needs no synchronisation with the host.
    """
    batch, keys = shape
    counts = torch.arange(1, keys + 1, device=device).repeat(batch, 1)
    first = torch.zeros_like(counts[:, -queries:])
    stop = counts[:, -queries:] if causal else torch.full_like(first, keys)
    documents, limits = None if timeline is None else timeline.documents, []
    if documents is not None:
        counts = (documents != PADDING).cumsum(1)
        limits.append((documents.cummax(1).values, 0))  # padding counts with the document before it
    for order, reach in limits if window is None else [*limits, (counts, window)]:
        own = order[:, -queries:]
        first = first.maximum(torch.searchsorted(order, own - reach))
        stop = stop if causal else stop.minimum(torch.searchsorted(order, own + reach, right=True))
    if documents is None:
        return Spans(first, stop, counts, counts - 1, None, causal)
    return Spans(first, stop, counts, counts.where(documents != PADDING, 0) - 1, _reset_and_mask(documents), causal)


def attend_spans(
    q: Tensor, k: Tensor, v: Tensor, spans: Spans, slopes: Tensor | None = None, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """`attend` by our kernels. It also gives the log-sum-exp of each query's scores, (batch, heads, queries)."""
    q, k, v = (x.transpose(1, 2) for x in (q.to(matmul_dtype(q)), k, v))
    reset, mask = spans.flags or (None, None)
    y, lse = span_attention(
        q, k, v, spans.first, spans.stop, ranks=None if mask is None and slopes is None else spans.ranks,
        slopes=slopes, scale=scale, reset=reset, mask=mask, causal=spans.causal,
    )  # fmt: skip
    return y.transpose(1, 2), lse.transpose(1, 2)


def _bias(
    rows: slice,
    columns: slice,
    timeline: Timeline | None,
    causal: bool,
    window: int | None,
    slopes: Tensor | None,
    device: torch.device,
) -> Tensor:
    """(batch or 1, heads or 1, rows, columns) in float32. Distances are taken in integers, so they are exact."""
    query_index = torch.arange(rows.start, rows.stop, device=device).view(1, 1, -1, 1)
    key_index = torch.arange(columns.start, columns.stop, device=device)
    masked = key_index > query_index if causal else torch.zeros(1, 1, 1, 1, dtype=torch.bool, device=device)
    if timeline is not None and timeline.documents is not None:
        masked = masked | (timeline.documents[:, None, rows, None] != timeline.documents[:, None, None, columns])
        query_index, key_index = timeline.positions[:, None, rows, None], timeline.positions[:, None, None, columns]
    if window is None and slopes is None:
        return torch.where(masked, -torch.inf, 0.0).float()
    distance = (query_index - key_index).abs()
    if window is not None:
        masked = masked | (distance > window)
    if slopes is None:
        return torch.where(masked, -torch.inf, 0.0).float()
    return (distance * -slopes.float().view(-1, 1, 1)).masked_fill_(masked, -torch.inf)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float | None, causal: bool = False) -> Tensor:
    """One call of SDPA, in the form that its fused kernels accept."""
    device = q.device.type
    if is_autocasting(q.device):  # cast by hand, since autocast would round the bias too
        dtype = matmul_dtype(q)
        with torch.autocast(device, enabled=False):
            return _sdpa(q.to(dtype), k.to(dtype), v.to(dtype), bias, scale, causal)
    if device == "cuda" and q.shape[2] < k.shape[2] and torch.backends.cuda.cudnn_sdp_enabled():
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return _sdpa(q, k, v, bias, scale, causal)  # cuDNN would build a plan for each length of the cache
    if device == "cpu" and q.dtype.itemsize == 2 and k.shape[2] <= FEW_KEYS:
        return _sdpa(q.float(), k.float(), v.float(), bias, scale, causal).to(q.dtype)
    if bias is not None and (device != "cpu" or q.dtype == torch.float64):
        bias = bias.to(q.dtype)  # only the CPU kernel adds a float32 bias to 16-bit scores
    batch, heads, queries, head_dim = q.shape
    kv_heads = k.shape[1]
    if heads > kv_heads and (queries == 1 or (bias is not None and bias.shape[1] == heads)):
        # The heads of a group become further queries of one head, which then reads its keys once.
        if bias is not None and bias.shape[1] == heads:
            bias = bias.reshape(bias.shape[0], kv_heads, -1, bias.shape[3])
        output = scaled_dot_product_attention(q.reshape(batch, kv_heads, -1, head_dim), k, v, bias, scale=scale)
        return output.reshape(batch, heads, queries, -1)
    if heads > kv_heads and device != "cpu" and (bias is not None or q.dtype == torch.float32):
        k, v = (x.repeat_interleave(heads // kv_heads, 1) for x in (k, v))  # that GPU kernel has no grouped form
    return scaled_dot_product_attention(q, k, v, bias, is_causal=causal, scale=scale, enable_gqa=heads > k.shape[1])
