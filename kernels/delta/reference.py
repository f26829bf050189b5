"""The gated delta rule in plain PyTorch: a triangular solve inside a chunk, and the recurrence between chunks.

A chunk's steps are the rows of Q, K and V, and S enters it. M_ij is the decay from step j to step i, e the decay
since the chunk began and w that until it ends. The rows of U are what each step writes:

    (I + β ⊙ J) U = β ⊙ (V − e ⊙ K S)      with J the part of M ⊙ K Kᵀ below the diagonal
    O = e ⊙ Q S + (M ⊙ Q Kᵀ) U             S ← e_last·S + (w ⊙ K)ᵀ U
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime import bounded_rates
from ..runtime.isolation import isolate, only
from ..ssd.reference import decay_matrix

CHUNK = 32


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, initial_state: Tensor | None,
    reset: Tensor | None, mask: Tensor | None, scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`log_decay` and `beta` must be 0 on padding, and `reset` false. Computes in the dtype of `beta`."""
    q, k, v = (only(mask, tensor) for tensor in (q, k, v))
    if reset is None:
        o, S = _by_chunks(q, k, v, log_decay, beta, initial_state, scale=scale)
    else:
        log_decay = bounded_rates(log_decay.masked_fill(reset[..., None], -torch.inf))  # −∞ would taint its document
        o, S = isolate(partial(_by_chunks, scale=scale), (q, k, v, log_decay, beta), initial_state, reset, mask)
    return only(mask, o), S


def _by_chunks(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, initial_state: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    batch, length, heads, width = v.shape
    size = max(1, min(CHUNK, length))
    count = max(1, -(-length // size))

    def in_chunks(tensor: Tensor) -> Tensor:
        """-> (chunks, batch, heads, steps, width). The steps added at the end neither decay nor write."""
        padded = F.pad(tensor.to(beta.dtype), (0, 0, 0, 0, 0, count * size - length))
        return torch.unflatten(padded, 1, (count, size)).permute(1, 0, 3, 2, 4)

    Q, K = (in_chunks(tensor).repeat_interleave(heads // q.shape[2], dim=2) for tensor in (q, k))
    V, g, b = in_chunks(v), in_chunks(log_decay[..., None]), in_chunks(beta[..., None])
    M, e = decay_matrix(g.squeeze(-1)), g.cumsum(-2).exp()
    # By substitution: a series in powers of β ⊙ J loses every digit when keys repeat.
    lower = (b * M * (K @ K.mT)).tril(-1)
    T = torch.linalg.solve_triangular(lower, torch.diag_embed(b.squeeze(-1)), upper=False, unitriangular=True)
    mixing, written = M * (Q @ K.mT), (M[..., -1, :, None] * K).mT

    S = beta.new_zeros(batch, heads, k.shape[3], width) if initial_state is None else initial_state
    outputs = []
    for Q_c, K_c, V_c, T_c, e_c, mixing_c, written_c in zip(Q, K, V, T, e, mixing, written, strict=True):
        U = T_c @ (V_c - e_c * (K_c @ S))
        outputs.append(e_c * (Q_c @ S) + mixing_c @ U)
        S = e_c[..., -1:, :] * S + written_c @ U
    o = torch.cat([output.transpose(1, 2) for output in outputs], 1)[:, :length]
    return (scale * o).to(v.dtype), S
