"""A token's ops as Triton kernels, which a CUDA graph replays with no Python between them.

The token's number lives on the device, so that one graph serves all of a program's tokens.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ..runtime.gpu import block_for, cdiv, launch
from . import gpu_kernels as kernels
from .op import KEYS, Op
from .reference import FUNCTIONS

FEW_ROWS = 4  # beyond which the library's matmul reads the weights less often than a product per row
LONGEST_CHAIN = 8
TILE = 1024  # numbers that a program of four warps holds


def build(ops: Sequence[Op]) -> Callable[[int], None]:
    return _Replayed(ops)


class _Replayed:
    """The first token compiles the kernels, and the second is captured."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self.token = ops[0].operands[0].new_zeros(1, dtype=torch.int64)
        self.launches = [_prepare(chain, self.token) for chain in _chains(ops)]
        self.graph: torch.cuda.CUDAGraph | None = None
        self.compiled = False

    def __call__(self, token: int) -> None:
        self.token.fill_(token)
        if not (self.compiled and self.token.is_cuda):
            self.compiled = True
            return self._launch()
        with torch.cuda.device(self.token.device):
            if self.graph is None:
                self.graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self.graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                    self._launch()
            return self.graph.replay()

    def _launch(self) -> None:
        for run in self.launches:
            run()


def _chains(ops: Sequence[Op]) -> list[list[Op]]:
    """Elementwise ops share a kernel for as long as no element waits for another."""
    chains: list[list[Op]] = []
    for op in ops:
        if chains and len(chains[-1]) < LONGEST_CHAIN and all(_joins(earlier, op) for earlier in chains[-1]):
            chains[-1].append(op)
        else:
            chains.append([op])
    return chains


def _joins(first: Op, second: Op) -> bool:
    if not {first.name, second.name} <= FUNCTIONS.keys() or first.operands[0].shape != second.operands[0].shape:
        return False
    moving = any(first.operands[4:] + second.operands[4:])
    return all(
        x.untyped_storage() is not out.untyped_storage()
        or (not moving and x.storage_offset() == out.storage_offset() and x.stride() == out.stride())
        for writer, other in itertools.permutations((first, second))
        for out, x in itertools.product(writer.operands[:1], other.operands[:4])
        if x is not None
    )


def _prepare(chain: Sequence[Op], token: Tensor) -> Callable[[], object]:
    name, units, _, operands = chain[0]
    out, sizes, constants = operands[0], tuple[Any, ...](), dict[str, Any]()
    if name in FUNCTIONS:
        arguments = " ".join(op.name for op in chain), tuple(map(_link, chain)), token, *out.shape
        return partial(launch, kernels.elementwise, cdiv(out.numel(), 256), out.device, *arguments, BLOCK=256)
    match name:
        case "recurrence":
            _, kernel, *division = operands
            return partial(kernel.launch, "forward", *division, None, None)
        case "reduce":
            _, n, inner = operands[1].shape
            across = block_for(inner, 1, 64)
            constants = {"N": n, "INNER": inner, "BLOCK_N": block_for(n, 1, TILE // across), "BLOCK": across}
            units *= cdiv(inner, across)
        case "gather":
            constants, units = {"N": units, "BLOCK": 256}, cdiv(units, 256)
        case "linear" if len(out) > FEW_ROWS:
            _, x, weight, bias = operands
            return lambda: out.copy_(torch.nn.functional.linear(x.to(weight.dtype), weight, bias))
        case "linear" | "experts":
            *experts, outputs, inputs = operands[2].shape
            across = block_for(inputs, 16, TILE)
            constants = {"N": outputs, "K": inputs, "OUTPUTS": 4 * TILE // across, "BLOCK": across}
            constants |= {"SLOTS": out.shape[1], "EXPERTS": experts[0]} if experts else {}
            units, sizes = out.shape[:-1].numel() * cdiv(outputs, constants["OUTPUTS"]), () if experts else (len(out),)
        case "top" | "pick":
            count, n = out.shape[1], operands[1].shape[1]
            constants = {"COUNT": count, "N": n, "BLOCK": block_for(n if name == "top" else count, 16)}
        case "norm" | "rotate":
            constants = {"HEADS": out.shape[1], "N": out.shape[2], "BLOCK": block_for(out.shape[2], 16)}
            constants |= {"PAIRS": operands[2].shape[2]} if name == "rotate" else {"num_warps": 8}
        case "convolve":
            constants = {"CHANNELS": out.shape[1], "PAST": operands[1].shape[2], "BLOCK": 128}
            units = len(out) * cdiv(out.shape[1], 128)
        case "recur" | "delta_rule":
            (rows, heads, size), (_, groups, n) = out.shape, operands[-2].shape
            part = max(1, TILE // block_for(n, 16))
            constants = {"HEADS": heads, "GROUPS": groups, "P": size, "N": n}
            constants |= {"BLOCK_P": part, "BLOCK_N": block_for(n, 16)}
            units = rows * heads * cdiv(size, part)
        case "attend" | "merge":
            rows, heads, count, size = operands[name == "merge"].shape
            constants = {"HEADS": heads, "D": size - 2, "BLOCK": block_for(size - 2, 16)}
            sizes = (count,)
            if name == "attend":
                constants |= {"GROUPS": operands[2].shape[1], "KEYS": KEYS}
                units, sizes = rows * heads * count, (count, operands[2].shape[2], token)
    arguments = *map(_described, operands), *sizes
    return partial(launch, getattr(kernels, name), units, out.device, *arguments, **constants)


def _link(op: Op) -> tuple[Any, ...]:
    out, a, b, c, out_moves, a_moves = op.operands

    def onward(x: Tensor, moves: int) -> tuple[Any, ...]:  # later tokens' slots follow it
        rest = x.untyped_storage().nbytes() // x.itemsize - int(x.storage_offset())
        return x.as_strided((rest,), (1,)) if moves else x, *x.stride()

    others = [_described(x) for x in (b, c) if x is not None]  # Triton 3.6 does not take None inside a tuple
    return onward(out, out_moves), onward(a, a_moves), out_moves, a_moves, *others


def _described(x: Any) -> Any:
    """A tensor with all its strides. It is never copied, as it may be a state or a later op's result."""
    return (x, *x.stride()) if isinstance(x, Tensor) else tl.constexpr(x) if isinstance(x, bool) else x
