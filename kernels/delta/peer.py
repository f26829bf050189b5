"""fla's chunked gated delta rule, in bfloat16: it multiplies float32 as TF32, and a state can overflow float16.

Its own way to pack documents needs their number on the host. A reset is given to it as a decay of 0 instead.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..runtime.peers import LONGEST_GRID_AXIS, MOST_ELEMENTS, Form, Peer, by_document
from ..runtime.selfcheck import Draw
from .op import LONGEST_GPU_KEY, gated_delta_rule

CHUNK = 64  # steps
# The peer subtracts running sums of log decays, so none may be infinite. The exponential of this one is 0 in float32.
LOG_ZERO = -128.0


def _form(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, initial_state: Tensor | None,
    reset: Tensor | None, mask: Tensor | None, scale: float,
) -> Form | None:  # fmt: skip
    (batch, length, heads, V), (key_heads, K), chunks = v.shape, k.shape[2:], -(-v.shape[1] // CHUNK)
    fits = length > 1 and K <= LONGEST_GPU_KEY and max(batch * heads, chunks) <= LONGEST_GRID_AXIS
    if not fits or not 0 < batch * chunks * heads * K * V <= MOST_ELEMENTS or not q.dtype == k.dtype == v.dtype:
        return None
    return Form((key_heads, heads, K, V), masked=reset is not None or mask is not None)


def _run(
    kernel: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor,
    initial_state: Tensor | None, reset: Tensor | None, mask: Tensor | None, scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    def run(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, start: Tensor | None) -> Any:
        g = log_decay if reset is None else log_decay.masked_fill(reset[..., None], LOG_ZERO)
        return kernel(q, k, v, g=g, beta=beta, scale=scale, initial_state=start, output_final_state=True)

    return by_document(run, (q, k, v, log_decay.clamp(min=LOG_ZERO), beta), initial_state, reset, mask)


def _arguments(draw: Draw, batch: int, length: int, form: Form) -> dict[str, Any]:
    key_heads, heads, K, V = form.widths
    q, k = normalize(draw.parameter(2, batch, length, key_heads, K), dim=-1).to(draw.dtype)
    return (draw.documents(batch, length) if form.masked else {}) | {
        "q": q, "k": k, "v": draw.activation(batch, length, heads, V),
        "log_decay": -draw.parameter(batch, length, heads).abs() / 20,
        "beta": 2 * draw.parameter(batch, length, heads).sigmoid(), "initial_state": draw.parameter(batch, heads, K, V),
    }  # fmt: skip


PEER = Peer(
    package="fla",
    kernel="fla.ops.gated_delta_rule:chunk_gated_delta_rule",
    dtypes=(torch.bfloat16,),
    form=_form,
    run=_run,
    function=gated_delta_rule,
    arguments=_arguments,
    forms=[Form((16, 32, 128, 128), masked) for masked in (False, True)],
    length=75,
)
