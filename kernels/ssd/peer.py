"""mamba-ssm's chunked SSD, in bfloat16: it multiplies float32 as TF32, and a state can overflow float16."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime.peers import LONGEST_GRID_AXIS, Form, Peer, by_document
from ..runtime.selfcheck import Draw
from .op import ssd

CHUNK = 256  # steps, as in the published models


def _form(
    x: Tensor, step: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, initial_state: Tensor | None,
    reset: Tensor | None, mask: Tensor | None,
) -> Form | None:  # fmt: skip
    (batch, length, heads, p), (groups, n) = x.shape, B.shape[2:]
    # The states of all chunks are one tensor, which is no larger than x while n is at most a chunk.
    fits = length > 1 and 0 < n <= CHUNK and batch * -(-length // CHUNK) * groups <= LONGEST_GRID_AXIS
    return Form((heads, p, groups, n), masked=reset is not None or mask is not None) if fits else None


def _run(
    kernel: Callable[..., Any], x: Tensor, step: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None,
    initial_state: Tensor | None, reset: Tensor | None, mask: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The peer takes each token's document number, and gives the initial state to document 0."""
    if reset is not None and mask is not None:
        reset = reset & mask
    documents = None if reset is None else reset.cumsum(1, dtype=torch.int32)

    def run(x: Tensor, step: Tensor, B: Tensor, C: Tensor, start: Tensor | None) -> Any:
        return kernel(x, step, A, B, C, CHUNK, D=D, initial_states=start, seq_idx=documents, return_final_states=True)

    start = None if initial_state is None else initial_state.float()
    return by_document(run, (x, step, B.to(x.dtype), C.to(x.dtype)), start, reset, mask)


def _arguments(draw: Draw, batch: int, length: int, form: Form) -> dict[str, Any]:
    heads, p, groups, n = form.widths
    return (draw.documents(batch, length) if form.masked else {}) | {
        "x": draw.activation(batch, length, heads, p), "delta": draw.activation(batch, length, heads) - 4,
        "B": draw.activation(batch, length, groups, n) / 8, "C": draw.activation(batch, length, groups, n),
        "A": -draw.parameter(heads).exp(), "D": draw.parameter(heads), "delta_softplus": True,
        "initial_state": draw.parameter(batch, heads, p, n),
    }  # fmt: skip


PEER = Peer(
    package="mamba-ssm",
    kernel="mamba_ssm.ops.triton.ssd_combined:mamba_chunk_scan_combined",
    dtypes=(torch.bfloat16,),
    form=_form,
    run=_run,
    function=ssd,
    arguments=_arguments,
    forms=[Form((32, 64, 1, 128), masked) for masked in (False, True)],
    length=300,
)
