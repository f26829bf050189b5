"""Products with matrices that `packing.py` has stored in 8 bits. They have no gradient and no GPU kernel.

`cpu.py` and `reference.py` each have two functions:

    product(x, packed, outputs, bias) -> (..., outputs) in the type of x
    look_up(packed, rows, inputs) -> (len(rows), inputs) in float32
"""

from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..runtime import check_floats, check_rank, choose_backend, define
from ..runtime.backend import implementation
from ..runtime.checks import check_placement
from ..runtime.registration import needs_grad, untraced
from . import reference
from .packing import packed_shape


def int8_linear(
    x: Tensor, packed: Tensor, outputs: int, bias: Tensor | None = None, *, backend: str | None = None
) -> Tensor:
    """x·Wᵀ + bias, where x is (..., inputs) and `packed` is `pack(W)` for a W of (outputs, inputs)."""
    _check_packed(x, packed, (outputs, check_rank("x", x, "...", "inputs")[-1]))
    check_floats(x.device, x=(x, x.shape), bias=(bias, (outputs,)))
    run = _linear if untraced(x, packed, bias) and not needs_grad(x, bias) else LINEAR
    y: Tensor = run(choose_backend("int8", backend, x, bias), x, packed, outputs, bias)
    return y


def int8_expert_linear(
    x: Tensor, packed: Tensor, outputs: int, chosen: Tensor, *, summed: bool = False, backend: str | None = None
) -> Tensor:
    """`kernels.experts.expert_linear`, where `packed` is `pack(W)` for a W of (experts, outputs, inputs)."""
    *tokens, own_slots, inputs = check_rank("x", x, "...", "slots", "inputs")
    _check_packed(x, packed, (len(packed), outputs, inputs))
    check_floats(x.device, x=(x, x.shape))
    if chosen.is_floating_point() or chosen.dim() == 0:
        raise TypeError(f"chosen must be (..., slots) integers, not {chosen.dtype} {tuple(chosen.shape)}")
    check_placement("chosen", chosen, (*tokens, chosen.shape[-1] if own_slots == 1 else own_slots), x.device)
    x, chosen = x.reshape(-1, own_slots, inputs), chosen.reshape(-1, chosen.shape[-1])
    y: Tensor = EXPERTS(choose_backend("int8", backend, x), x, packed, outputs, chosen)
    y = y.view(*tokens, *y.shape[1:])
    return y.sum(-2) if summed else y


def int8_embedding(ids: Tensor, packed: Tensor, rows: int, width: int, *, backend: str | None = None) -> Tensor:
    """W[ids] in float32, where `packed` is `pack(W)` for a W of (rows, width)."""
    if ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"ids must be int64 or int32, not {ids.dtype}")
    _check_packed(ids, packed, (rows, width))
    run = _embedding if untraced(ids, packed) else EMBEDDING
    y: Tensor = run(choose_backend("int8", backend, ids), ids, packed, rows, width)
    return y


def _check_packed(x: Tensor, packed: Tensor, shape: tuple[int, ...]) -> None:
    if not x.is_cpu:
        raise ValueError(f"int8 weights run on a CPU only, not on {x.device}; there, load the model in bfloat16")
    check_placement(f"a packed matrix of {shape}", packed, packed_shape(shape), x.device)
    if packed.dtype != torch.int8 or not packed.is_contiguous():
        raise TypeError("packed must be a contiguous int8 tensor, as pack() returns")


def _backend(name: str) -> ModuleType:
    return reference if name == "reference" else implementation("int8", name)


def _linear(backend: str, x: Tensor, packed: Tensor, outputs: int, bias: Tensor | None) -> Any:
    return _backend(backend if x.numel() and outputs else "reference").product(x, packed, outputs, bias)


def _embedding(backend: str, ids: Tensor, packed: Tensor, rows: int, width: int) -> Any:
    flat = ids.flatten()
    if outside := [row for row in flat.tolist() if not 0 <= row < rows]:
        raise IndexError(f"index {outside[0]} is outside an embedding of {rows} rows")
    return _backend(backend).look_up(packed, flat, width).view(*ids.shape, width)


def _experts(backend: str, x: Tensor, packed: Tensor, outputs: int, chosen: Tensor) -> Tensor:
    """One product for each expert that was chosen, on all of its slots. x is (tokens, slots or 1, inputs)."""
    y, slots = x.new_zeros(*chosen.shape, outputs), chosen.shape[1]
    experts, order = chosen.flatten().sort()
    experts, counts = experts.unique_consecutive(return_counts=True)
    rows, sources = x.flatten(0, 1), order if x.shape[1] == slots else order // slots
    sizes = counts.tolist()
    for expert, own, source in zip(experts.tolist(), order.split(sizes), sources.split(sizes), strict=True):
        if 0 <= expert < len(packed):
            y.flatten(0, 1)[own] = _linear(backend, rows[source], packed[expert], outputs, None)
    return y


def _refuse_backward(*_: Any) -> NoReturn:
    raise RuntimeError("int8 weights are for inference, and have no backward; to train, load the model in float32")


LINEAR = define(
    "int8_linear",
    "(str backend, Tensor x, Tensor packed, int outputs, Tensor? bias) -> Tensor",
    _linear,
    lambda backend, x, packed, outputs, bias: x.new_empty(*x.shape[:-1], outputs),
)
EXPERTS = define(
    "int8_experts",
    "(str backend, Tensor x, Tensor packed, int outputs, Tensor chosen) -> Tensor",
    _experts,
    lambda backend, x, packed, outputs, chosen: x.new_empty(*chosen.shape, outputs),
)
EMBEDDING = define(
    "int8_embedding",
    "(str backend, Tensor ids, Tensor packed, int rows, int width) -> Tensor",
    _embedding,
    lambda backend, ids, packed, rows, width: ids.new_empty(*ids.shape, width, dtype=torch.float32),
)
torch.library.register_autograd(LINEAR, _refuse_backward)
torch.library.register_autograd(EXPERTS, _refuse_backward)
