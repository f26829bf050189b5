"""mamba-ssm's SSD."""

import math

import torch
from torch import Tensor

from ..runtime import check_rank
from ..ssd import ssd
from .indices import documents, spans


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """x, z and the result: (b, l, h, p). dt: (b, l, h). B, C: (b, l, g, n). States: (b, h, p, n). seq_idx: (b, l).

    Returns the result, then the final states and the state after each span of `cu_seqlens`, where asked for.
    `chunk_size` changes no value, and the kernels choose their own.
    """
    flags = documents(seq_idx, check_rank("x", x, "b", "l", "h", "p")[:2], x.device)

    def run(steps: slice, initial: Tensor | None, gate: Tensor | None) -> tuple[Tensor, Tensor]:
        reset, mask = (None if flag is None else flag[:, steps] for flag in flags)
        y, state = ssd(
            x[:, steps], dt[:, steps], A, B[:, steps], C[:, steps], D, gate, dt_bias, dt_softplus,
            delta_limit=dt_limit, initial_state=initial, reset=reset, mask=mask,
        )  # fmt: skip
        return y if mask is None else y.masked_fill(~mask[..., None, None], 0), state.to(state_dtype or state.dtype)

    y, final = run(slice(None), initial_states, z)
    states = [final] if return_final_states else []
    if return_varlen_states:
        if cu_seqlens is None or len(x) != 1:
            raise ValueError("return_varlen_states needs cu_seqlens and a batch of one row")
        ends = [run(span, None if span.start else initial_states, None)[1] for span in spans(cu_seqlens, x.shape[1])]
        states.append(torch.cat(ends))
    return (y, *states) if states else y
