"""RMSNorm fused with the residual add."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from ....kernels.norm import add_rms_norm
from ....kernels.runtime import peers
from .. import Case, Entrant, Setup, benchmark, compiled, forward_backward

EPS = 1e-5
Norm = Callable[[Tensor, Tensor, Tensor], Any]  # x, residual, weight -> (y, x + residual)


@benchmark("kernels", lengths=(16384,), sweep=(1024, 4096, 16384, 65536))
def norm(setup: Setup) -> Case:
    """RMSNorm with the residual add, forward and backward."""
    width = setup.pick(768, smoke=16)
    x, residual = (setup.randn(setup.length, width, grad=True) for _ in range(2))
    weight = setup.randn(width, grad=True)
    upstream = [setup.randn(*x.shape) for _ in range(2)]

    def entrant(name: str, load: Callable[[], Norm], **options: Any) -> Entrant:
        return Entrant(name, lambda: forward_backward(load(), x, residual, weight, upstream=upstream), **options)

    return Case(
        shape=f"{setup.length:,} × {width}",
        tokens=setup.length,
        bytes_moved=8 * x.nbytes,  # both inputs share one gradient
        ours=entrant("longzoo", lambda: functools.partial(add_rms_norm, eps=EPS, backend=setup.backend)),
        rivals=[
            entrant("pytorch", lambda: _pytorch),
            entrant("torch.compile", lambda: compiled(_pytorch), slow=True),
            entrant("flash-attn", _flash_attn, needs=("flash_attn",), device="cuda"),
            entrant("liger", _liger, needs=("liger_kernel",), device="cuda"),
        ],
    )


def _pytorch(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return F.rms_norm(total, weight.shape, weight, EPS), total


def _flash_attn() -> Norm:
    run = peers.wrapper("norm")
    return lambda x, residual, weight: run(x, weight, residual, None, EPS, 1)


def _liger() -> Norm:
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction

    # Offset 0, Llama's casts, and not in place: that would overwrite the upstream gradient that all entrants share.
    return lambda *inputs: LigerFusedAddRMSNormFunction.apply(*inputs, EPS, 0.0, "llama", False)
