"""The public function of the gated delta rule.

The decays and write strengths are small tensors, so `reset` and `mask` are applied to them here.
`cpu.py` and `gpu.py` follow `runtime.Kernel`, with no axis empty:

    saved_shapes(batch, length, heads, K, V) -> the shapes of `errors` and `checkpoints`, in the backend's own layout
    forward(q, k, v, log_decay, beta, initial_state, scale, save, keep=None)
        -> o (v's type), state, errors, checkpoints (all float32; the last two of shape (0,) unless `save`)
    backward(do, dstate, q, k, v, log_decay, beta, initial_state, scale, errors, checkpoints, keep=None)
        -> dq, dk, dv, dlog_decay, dbeta, dinitial_state

    q, k              (batch, length, key heads, K); adjacent heads share a key head
    v, o, do          (batch, length, heads, V)
    log_decay, beta   (batch, length, heads) float32, contiguous: both 0 at padding, and log_decay −∞ at a reset
    initial_state     (batch, heads, K, V) float32, contiguous, or None
    keep              (batch, length) bool, contiguous, or None: where it is false, q, k, v and do are read as zeros

A step's error is v − Sᵀk, of which it writes the share beta. With the errors kept, the CPU's backward rebuilds the
states between checkpoints by one matmul and no solve.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..runtime import Kernel, check_flags, check_floats, check_rank, choose_backend, compute_dtype
from ..runtime.autocast import without_autocast
from ..runtime.backend import implementation
from ..runtime.checks import check_groups
from ..runtime.isolation import Packed, only
from ..runtime.peers import by_peer
from . import reference

LONGEST_GPU_KEY = 256  # a program holds whole columns of the state


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    reset: Tensor | None = None,
    mask: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Run S = exp(log_decay)·S, then S += beta·k(v − Sᵀk)ᵀ, per head; return o = scale·Sᵀq and the last S.

    q, k: (batch, length, key heads, K), already normalised. A key head serves adjacent value heads.
    v, o: (batch, length, value heads, V). o has v's type. `scale` defaults to 1/√K.
    log_decay, at most 0, and beta: (batch, length, value heads). The state stays bounded while beta·|k|² is in [0, 2].
    initial_state, state: (batch, value heads, K, V), both differentiable. The state is float32.
    reset: (batch, length) bool, true where a document starts and the state before it is dropped.
    mask: (batch, length) bool, false on padding, which leaves the state as it is and whose o is 0.
    """
    batch, length, key_heads, K = check_rank("q", q, "batch", "length", "key heads", "K")
    heads, V = check_rank("v", v, "batch", "length", "value heads", "V")[2:]
    check_rank("k", k, "batch", "length", "key heads", "K")
    check_rank("log_decay", log_decay, "batch", "length", "value heads")
    check_rank("beta", beta, "batch", "length", "value heads")
    check_floats(
        q.device,
        q=(q, q.shape),
        k=(k, q.shape),
        v=(v, (batch, length, heads, V)),
        log_decay=(log_decay, (batch, length, heads)),
        beta=(beta, (batch, length, heads)),
        initial_state=(initial_state, (batch, heads, K, V)),
    )
    check_flags(q.device, (batch, length), reset=reset, mask=mask)
    check_groups(key_heads, heads, "heads of q and k", "heads of v")
    scale = max(K, 1) ** -0.5 if scale is None else scale
    if not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be finite, not {scale}")

    floats = (q, k, v, log_decay, beta, initial_state)
    wide = compute_dtype(*floats)
    reset = reset if reset is None or mask is None else reset & mask
    log_decay, beta = (only(mask, tensor.to(wide)).contiguous() for tensor in (log_decay, beta))
    initial_state = None if initial_state is None else initial_state.to(wide).contiguous()
    if results := by_peer("delta", backend, q, k, v, log_decay, beta, initial_state, reset, mask, float(scale)):
        return results[0], results[1]
    backend = choose_backend("delta", backend, *floats)
    if backend == "reference" or v.numel() == 0 or K == 0 or (backend == "triton" and K > LONGEST_GPU_KEY):
        with without_autocast(q.device):
            return reference.gated_delta_rule(q, k, v, log_decay, beta, initial_state, reset, mask, float(scale))
    if reset is not None:
        log_decay = log_decay.masked_fill(reset[..., None], -torch.inf)
    inputs = (q, k, v, log_decay, beta, initial_state)
    if reset is None and mask is None:
        o, state = KERNEL(backend, *inputs, float(scale))
    else:
        o, state = PACKED(backend, *inputs, reset, mask, float(scale), True)
    return o, state


def _fake(backend: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    (batch, length, heads, V), K, save = v.shape, k.shape[3], rest[-1]
    saved = implementation("delta", backend).saved_shapes(batch, length, heads, K, V) if save else [(0,), (0,)]
    state = v.new_empty((batch, heads, K, V), dtype=torch.float32)
    return v.new_empty(v.shape), state, *map(state.new_empty, saved)


_SCHEMA: dict[str, Any] = dict(
    inputs="Tensor q, Tensor k, Tensor v, Tensor log_decay, Tensor beta, Tensor? initial_state",
    options="float scale",
    outputs=2,
    saved=2,
    fake=_fake,
)
KERNEL = Kernel("delta", **_SCHEMA)
PACKED = Packed(KERNEL, _SCHEMA, tokens=("q", "k", "v"), scalars=("log_decay", "beta"))
