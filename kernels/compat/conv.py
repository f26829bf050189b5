"""causal-conv1d's functions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..conv import causal_conv1d
from ..runtime.checks import check_floats, check_placement, check_rank
from .indices import documents, read_rows, spans, write_rows


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """x and the result: (b, d, l). weight: (d, w). States: (b, d, w − 1), in x's type. seq_idx: (b, l)."""
    batch, _, length = check_rank("x", x, "b", "d", "l")
    reset, mask = documents(seq_idx, (batch, length), x.device)
    y, state = causal_conv1d(
        x.mT, weight, bias, activation=activation, initial_state=initial_states, reset=reset, mask=mask
    )
    if not return_final_states:
        return y.mT
    check_floats(x.device, final_states_out=(final_states_out, state.shape))
    return y.mT, state.to(x.dtype) if final_states_out is None else final_states_out.copy_(state)


@torch.no_grad()
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """x and the result: (b, d) or (b, d, l). Overwrites `conv_state`, (b, d, at least w − 1), the latest inputs.

    With `cache_seqlens`, (b), that is a ring whose next free column is cache_seqlens modulo its size.
    `conv_state_indices`, (b), picks rows of a larger state; −1 is padding, and gives 0.
    """
    tokens = x[..., None] if len(check_rank("x", x, "...", "b", "d")) == 2 else x
    batch, channels, length = check_rank("x", tokens, "b", "d", "l")
    size = check_rank("conv_state", conv_state, "b", "d", "columns")[2]
    past = check_rank("weight", weight, "d", "w")[1] - 1
    rows = batch if conv_state_indices is None else len(conv_state)
    check_floats(x.device, conv_state=(conv_state, (rows, channels, size)))
    if size < past:
        raise ValueError(f"conv_state needs at least {past} columns for a width of {past + 1}, not {size}")

    oldest_first = read_rows(conv_state, "conv_state_indices", conv_state_indices, batch)
    if cache_seqlens is not None:
        check_placement("cache_seqlens", cache_seqlens, (batch,), x.device)
        oldest_first = _turned(oldest_first, cache_seqlens)
    y, _ = causal_conv1d(tokens.mT, weight, bias, activation=activation, initial_state=oldest_first[..., size - past :])
    after = torch.cat([oldest_first, tokens], 2)[..., length:]
    if cache_seqlens is not None:
        after = _turned(after, -(cache_seqlens + length))
    return write_rows(conv_state, conv_state_indices, after, y.mT.reshape(x.shape))


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """(l, d) -> (documents, d, state_len): the last inputs of each span of `cu_seqlens`, after zeros if it is short."""
    length = check_rank("x", x, "l", "d")[0]
    return torch.stack([F.pad(x[span].T, (state_len - len(x[span]), 0)) for span in spans(cu_seqlens, length)])


def _turned(rings: Tensor, first: Tensor) -> Tensor:
    """Each row of (b, d, size) rings, read from its column `first` on."""
    size = rings.shape[2]
    return rings.gather(
        2, ((first[:, None, None] + torch.arange(size, device=rings.device)) % size).expand(rings.shape)
    )
