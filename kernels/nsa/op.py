"""`gpu.py` follows `runtime.Kernel`. A CPU has no kernel here: the model sorts its tokens by block instead."""

from torch import Tensor

from ..attention.op import allocate
from ..runtime import check_floats, choose_backend
from ..runtime.checks import check_groups, check_placement
from ..runtime.registration import KeepsOutputs
from . import reference


def block_attention(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, *, scale: float = 1.0, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """The arguments are `hsa`'s, with no axis empty, and the results are `span_attention`'s."""
    (batch, length, heads, d), (blocks, size, groups) = q.shape, k.shape[1:4]
    store = batch, blocks, size, groups, d
    check_floats(q.device, k=(k, store), v=(v, store))
    check_placement("indices", indices, (batch, length, groups, indices.shape[-1]), q.device)
    check_groups(groups, heads, "groups of k and v", "heads of q")
    if (backend := choose_backend("nsa", backend, q, k, v)) == "reference":
        return reference.block_attention(q, k, v, indices, scale)
    out, lse = KERNEL(backend, q, k, v.to(k.dtype), indices.int().contiguous(), None, None, float(scale))
    return out, lse


KERNEL = KeepsOutputs(
    "nsa",
    inputs="Tensor q, Tensor k, Tensor v",
    constants="Tensor indices, Tensor? out, Tensor? lse",
    options="float scale",
    outputs=2,
    fake=allocate,
)
