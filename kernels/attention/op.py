"""Attention in which each query sees one span of keys. `cpu.py` and `gpu.py` follow `runtime.Kernel`."""

from typing import Any

import torch
from torch import Tensor

from ..runtime import check_flags, check_floats, choose_backend
from ..runtime.checks import check_placement
from ..runtime.isolation import Packed, isolate, only
from ..runtime.registration import KeepsOutputs
from . import reference


def span_attention(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor, *, ranks: Tensor | None = None,
    slopes: Tensor | None = None, scale: float | None = None, reset: Tensor | None = None, mask: Tensor | None = None,
    causal: bool = True, backend: str | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Query i attends to the keys from first[i] to before stop[i]. Returns the result and its scores' log-sum-exp.

    q: (batch, queries, heads, d). k, v: (batch, keys, groups, d), of q's type. No axis is empty.
    first, stop: (batch, queries), from 0 to the number of keys. Neither may ever fall along a row.
    ranks: (batch, keys), each key's position, or −1 if it is padding that no query sees.
    slopes: (heads), by which a score falls per rank of distance. The queries have the last keys' ranks.
    reset, mask: (batch, keys), the documents and the real tokens, if the spans and `ranks` keep to them. They serve
    only to keep NaN where it belongs: from its token to the end of its document or, unless `causal`, in all of that.
    A query that sees nothing gives 0, with a log-sum-exp near −1e30.
    """
    (batch, queries, heads, d), (keys, groups) = q.shape, k.shape[1:3]
    store = batch, keys, groups, d
    check_floats(q.device, k=(k, store), v=(v, store), slopes=(slopes, (heads,)))
    for name, tensor, length in (("first", first, queries), ("stop", stop, queries), ("ranks", ranks, keys)):
        if tensor is not None:
            check_placement(name, tensor, (batch, length), q.device)
    check_flags(q.device, (batch, keys), reset=reset, mask=mask)
    if heads % groups or (slopes is not None and (ranks is None or queries > keys)):
        raise ValueError("groups must divide heads, and slopes need a rank for each query")
    if queries > keys and not (reset is None and mask is None):
        raise ValueError("reset and mask need a key for each query")
    first, stop = (x.clamp(0, keys).int().contiguous() for x in (first, stop))
    ranks, slopes = None if ranks is None else ranks.int().contiguous(), None if slopes is None else slopes.detach()
    scale = d**-0.5 if scale is None else float(scale)
    if (backend := choose_backend("attention", backend, q, k, v)) == "reference":

        def run(k: Tensor, v: Tensor, q: Tensor, _: None) -> list[Tensor]:
            out, lse = reference.span_attention(q, k, v, first, stop, ranks, slopes, scale)
            return [torch.cat((out.to(lse.dtype), lse[..., None]), -1)]

        tokens = [only(mask, x) for x in (k, v, q)]
        [both] = run(*tokens, None) if reset is None else isolate(run, tokens, None, reset, mask, causal=causal)  # type: ignore[call-arg]
        both = only(mask, both)
        return both[..., :-1].to(q.dtype), both[..., -1]
    inputs, rest = (q, k.to(q.dtype), v.to(q.dtype)), (first, stop, ranks, slopes, None, None, scale)
    if reset is None and mask is None:
        out, lse = KERNEL(backend, *inputs, *rest)
    else:
        out, lse = PACKED(backend, *inputs, reset, mask, *rest, causal)
    return out, lse


def allocate(backend: str, q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)


_SCHEMA: dict[str, Any] = dict(
    inputs="Tensor q, Tensor k, Tensor v",
    constants="Tensor first, Tensor stop, Tensor? ranks, Tensor? slopes, Tensor? out, Tensor? lse",
    options="float scale",
    outputs=2,
    fake=allocate,
)
KERNEL = KeepsOutputs("attention", **_SCHEMA)
PACKED = Packed(KERNEL, _SCHEMA, tokens=("q", "k", "v"))
