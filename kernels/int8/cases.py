"""The calls of this op's self-check. Between them they take every shape of the kernel's loops, and ragged edges."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.selfcheck import Case, Draw
from ..step import Program
from .op import int8_embedding, int8_expert_linear, int8_linear
from .packing import pack

OUTPUTS, INPUTS = 107, 75


def _arguments(draw: Draw, *rows: int, experts: int = 0) -> dict[str, Any]:
    x = draw.activation(*rows, INPUTS)
    if experts:  # some slots name none of them
        packed = pack(draw.parameter(experts, OUTPUTS, INPUTS))
        return {"x": x, "packed": packed, "outputs": OUTPUTS, "chosen": draw.integers(-1, experts, rows[0], 3)}
    packed = pack(draw.parameter(OUTPUTS, INPUTS))
    return {"x": x, "packed": packed, "outputs": OUTPUTS, "bias": draw.activation(OUTPUTS)}


def _table(draw: Draw) -> dict[str, Any]:
    packed = pack(draw.parameter(OUTPUTS, INPUTS))
    return {"ids": draw.integers(0, OUTPUTS, 2, 30), "packed": packed, "rows": OUTPUTS, "width": INPUTS}


@torch.no_grad()
def _decoding(x: Tensor, packed: Tensor, outputs: int, chosen: Tensor, backend: str) -> tuple[Tensor, ...]:
    p, x = Program(len(x), 1, x.device, backend), x.float()
    results = [p.int8_linear(rows, packed[0], outputs, x.flatten()[:outputs]) for rows in (x[0], x[:, 0])]
    results.append(p.int8_experts(x, packed, outputs, chosen.float()))
    p.run()
    return tuple(results)


CASES = [
    Case("8-bit weights, one row", int8_linear, lambda draw: _arguments(draw, 1), gradients=False),
    Case("8-bit weights, many rows", int8_linear, lambda draw: _arguments(draw, 3, 37), gradients=False),
    Case("8-bit experts", int8_expert_linear, lambda draw: _arguments(draw, 20, 3, experts=4), gradients=False),
    Case("8-bit embedding", int8_embedding, _table, gradients=False),
    Case("decoding with 8-bit weights", _decoding, lambda draw: _arguments(draw, 9, 1, experts=4), gradients=False),
]
