"""Hierarchical sparse attention with its selection, beside dense causal attention."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ....kernels import hsa as kernels
from .. import Case, Entrant, Setup, benchmark, forward_backward, relative_error

SWEEP = (1024, 4096, 16384, 65536)
CHECKED = 64  # last tokens whose results are compared with float64


@benchmark("kernels", lengths=(16384,), sweep=SWEEP)
def hsa(setup: Setup) -> Case:
    """Chunk selection and sparse attention at RAMba-370M's size, forward and backward."""
    return _case(setup, backward=True)


@benchmark("kernels", lengths=(16384,), sweep=SWEEP)
def hsa_forward(setup: Setup) -> Case:
    """Chunk selection and sparse attention at RAMba-370M's size, forward only."""
    return _case(setup, backward=False)


def _case(setup: Setup, backward: bool) -> Case:
    heads, d, top_k, size, r = setup.pick((16, 64, 8, 64, 1024), smoke=(2, 16, 2, 4, 16))
    chunks = max(1, setup.length // size)
    q, query = (setup.randn(1, setup.length, *shape, grad=backward) for shape in ((heads, d), (1, r)))
    k, v = (setup.randn(1, chunks, size, 1, d, grad=backward) for _ in range(2))
    landmarks, upstream = setup.randn(1, chunks, 1, r, grad=backward), setup.randn(*q.shape)
    visible = kernels.visible_chunks(torch.arange(setup.length, device=setup.device), size)

    def timed(
        function: Callable[..., Tensor], *inputs: Tensor, upstream: Tensor
    ) -> Callable[[], Tensor | Sequence[Tensor]]:
        return forward_backward(function, *inputs, upstream=upstream) if backward else lambda: [function(*inputs)]

    def sparse(backend: str | None) -> Callable[[], Tensor | Sequence[Tensor]]:
        return timed(
            functools.partial(_retrieve, top_k, visible, backend), q, query, landmarks, k, v, upstream=upstream
        )

    def dense() -> Callable[[], Tensor | Sequence[Tensor]]:
        by_head = [x.detach().flatten(1, -3).transpose(1, 2).contiguous().requires_grad_(backward) for x in (q, k, v)]
        attend = functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
        return timed(attend, *by_head, upstream=upstream.transpose(1, 2).contiguous())

    def verify(results: Sequence[Tensor]) -> float:
        """The output and the gradients of both queries, which depend on no other token."""
        tail = [x[:, -CHECKED:] for x in (q, query)]
        inputs = [x.detach().double().requires_grad_(backward) for x in (*tail, landmarks, k, v)]
        reference = functools.partial(_retrieve, top_k, visible[-CHECKED:], "reference")
        expected = timed(reference, *inputs, upstream=upstream[:, -CHECKED:].double())()
        return max(relative_error(x[:, -CHECKED:], y) for x, y in zip(results[:3], expected, strict=False))

    attention = 4 * int(visible.clamp(max=top_k).sum()) * size * heads * d
    return Case(
        shape=f"{setup.length:,} tokens, {heads} heads of {d}, one KV head, K = {top_k}, S = {size}, r = {r:,}",
        tokens=setup.length,
        flops=2 * int(visible.sum()) * r + attention * (3 if backward else 1),
        ours=Entrant("longzoo", lambda: sparse(None)),
        verify=verify,
        rivals=[
            Entrant("SDPA (dense, causal)", dense, same_result=False, max_length=_longest_dense(setup)),
            # Rounding may settle a near tie the other way, so among many tokens the two need not agree on all.
            Entrant("pytorch gather", lambda: sparse("reference"), same_result=False, max_length=4096, is_ours=True),
        ],
    )


def _longest_dense(setup: Setup) -> int:
    return 2**18 if setup.device.type == "cuda" else 2**14


def _retrieve(top_k: int, visible: Tensor, backend: str | None, *inputs: Tensor) -> Tensor:
    q, query, landmarks, k, v = inputs
    selection = kernels.select_chunks(query, landmarks, top_k, visible, backend=backend)
    return kernels.hsa(q, k, v, selection.indices, kernels.chunk_weights(selection), backend=backend)
