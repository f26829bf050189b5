"""What the Triton kernels share: launching, addressing, arithmetic, and joining the segments of a recurrence."""

import functools
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Protocol, overload

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_hip

from .native import rows


class _Jit(Protocol):
    """`triton.jit`, bare or with options."""

    @overload
    def __call__(self, function: Callable[..., Any], /) -> Any: ...
    @overload
    def __call__(self, **options: Any) -> Callable[[Callable[..., Any]], Any]: ...


jit: _Jit = triton.jit

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
LOG2E = tl.constexpr(math.log2(math.e))
LN2 = tl.constexpr(math.log(2))
_UNITS = {unit: tl.constexpr(unit) for unit in (1, 8)}


def launch(kernel: Any, programs: int, device: torch.device, *arguments: Any, **constants: Any) -> None:
    """Run `programs` instances on `device`. All lie on grid axis 0, because the other two end at 65,535."""
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        kernel[(programs,)](*arguments, **constants, enable_fp_fusion=True)


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """Off a GPU this is an H100's count, so that the interpreter and the compile checks follow its plans."""
    return int(torch.cuda.get_device_properties(device).multi_processor_count) if device.type == "cuda" else 132


@functools.cache
def capability(device: torch.device) -> int | None:
    """NVIDIA's compute capability, such as 90 for Hopper. None on AMD and in the interpreter."""
    if INTERPRETED:
        return None
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        target = triton.runtime.driver.active.get_current_target()
    return int(target.arch) if target.backend == "cuda" else None


def has_tensor_cores(device: torch.device) -> bool:
    """Triton uses none on NVIDIA's cards before Ampere, such as the T4."""
    return (capability(device) or 80) >= 80


def operand_bytes(x: Tensor) -> int:
    """The room that an element of `x` takes in a matmul, by which tiles are sized.

    Without tensor cores, every operand is widened to float32 in shared memory and in registers.
    """
    return x.itemsize if has_tensor_cores(x.device) else 4


def registers(device: torch.device, count: int) -> dict[str, int]:
    """The launch option for `count` registers a thread. Without it the assembler may spill to fit more warps."""
    return {} if capability(device) is None else {"maxnreg": count}


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def block_for(size: int, least: int, most: int | None = None) -> int:
    """The power of two that covers `size`, within the limits."""
    block = max(least, 1 << max(size - 1, 0).bit_length())
    return block if most is None else min(block, most)


def segment_length(length: int, programs: int, wanted: int, unit: int) -> int:
    """Steps per segment, a multiple of `unit`, so that about `wanted` programs run where one segment has `programs`.

    Cutting a recurrence costs a second pass over it, which two segments would not repay.
    """
    units = cdiv(length, unit)
    segments = min(units, wanted // programs, 256)
    return unit * (cdiv(units, segments) if segments > 2 else units)


def strided(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """A kernel argument for `at`: the tensor, with a contiguous last axis, and its other strides.

    Triton makes vector loads only of what it knows to be aligned, and on its own notices only multiples of 16.
    Strides are therefore counted in units of 8 where they can be, as in a vocabulary of 50,280.
    """
    tensor = rows(tensor)
    if tensor is None:
        return None
    strides = tensor.stride()[:-1]
    unit = 8 if math.gcd(*strides) % 8 == 0 else 1
    return tensor, _UNITS[unit], *(stride // unit for stride in strides)


def sequence(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """As `strided`, for (batch, length, ...) whose strides after the first never change in a model.

    Those become constants, so that the addresses of a tile are one register and fixed offsets.
    """
    argument = strided(tensor)
    return None if argument is None else (*argument[:3], *map(tl.constexpr, argument[3:]))


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


@jit
def at(source: tl.tuple, indices: tl.tuple) -> tl.tensor:
    """Pointers to the rows of a `strided` tensor. Indices are widened before they meet a stride."""
    offset = tl.cast(indices[0], tl.int64) * source[2]
    for axis in tl.static_range(1, len(indices)):
        offset = offset + tl.cast(indices[axis], tl.int64) * source[2 + axis]
    return source[0] + offset * source[1]


@jit
def steps_ahead(source: tl.tuple, STEPS: tl.constexpr) -> tl.tensor:
    """The offsets of the next steps of a `sequence`."""
    return tl.arange(0, STEPS).to(tl.int64) * source[3] * source[1]


@jit
def peel(number: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Take the fastest index off a program's number: the rest, and that index as int64."""
    return number // count, (number % count).to(tl.int64)


@jit
def only_if(flag: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`flag & mask` for a scalar flag, which the interpreter would turn into integers."""
    return tl.where(flag, mask, False)


@jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a·b in float32. Operands in float32 keep their precision, where Triton's default is TF32."""
    if INTERPRETED:  # which cannot multiply bfloat16
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    elif a.dtype != tl.float32:
        total = tl.dot(a, b, total)
    elif is_hip():
        total = tl.dot(a, b, total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total, input_precision="tf32x3")
    return total


@jit
def vectors(rows: tl.tensor, present: tl.tensor, D: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tensor:
    d = tl.arange(0, BLOCK_D)[None, :]
    return tl.load(rows[:, None] + d, present[:, None] & (d < D), 0.0)


@jit
def products(rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return dot(rows, tl.trans(columns), tl.zeros((rows.shape[0], columns.shape[0]), tl.float32))


@jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """For positive x. Division would spend four more instructions on scaling its arguments."""
    root = tl.rsqrt(x)
    return root * root


@jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return _reciprocal(1 + tl.exp2(x * -LOG2E))


@jit
def silu_and_slope(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    share = sigmoid(x)
    return x * share, share * (1 + x * (1 - share))


@jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Accurate far below zero too: with e = exp(−|x|), log(1 + e) is the series of 2·atanh(e / (2 + e))."""
    e = tl.exp2(tl.abs(x) * -LOG2E)
    s = e * _reciprocal(2 + e)
    q = s * s
    return tl.maximum(x, 0.0) + s * (2 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9 + q * (2 / 11 + q / 6))))))


def carry(added: Tensor, decays: Tensor, initial: Tensor | None, reverse: bool) -> tuple[Tensor, Tensor]:
    """The state that enters each segment, and the one that leaves the last: state ← decay·state + added.

    added: (batch, segments, ...), where a segment ends if it starts from zero. decays: leading axes of that shape.
    initial: (batch, ...). All are contiguous float32. With `reverse` the last segment comes first.
    """
    batch, segments, *shape = added.shape
    size = math.prod(shape)
    entering, final = torch.empty_like(added), added.new_empty(batch, *shape)
    launch(
        _carry, batch * cdiv(size, 512), added.device, added, decays, initial, entering, final, segments,
        SIZE=size, SHARING=added.numel() // decays.numel(), REVERSE=reverse, BLOCK=512, num_warps=4,
    )  # fmt: skip
    return entering, final


@jit(do_not_specialize=["segments"])
def _carry(
    added: tl.tensor, decays: tl.tensor, initial: tl.tensor, entering: tl.tensor, final: tl.tensor,
    segments: tl.tensor, SIZE: tl.constexpr, SHARING: tl.constexpr, REVERSE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    batch, block = peel(tl.program_id(0), (SIZE + BLOCK - 1) // BLOCK)
    batch = batch.to(tl.int64)
    i = block * BLOCK + tl.arange(0, BLOCK)
    inside = i < SIZE
    state = tl.zeros((BLOCK,), tl.float32) if initial is None else tl.load(initial + batch * SIZE + i, inside)
    for visited in tl.range(segments, num_stages=4):
        row = batch * segments + (segments - 1 - visited if REVERSE else visited)
        decay = tl.load(decays + row * (SIZE // SHARING) + i // SHARING, inside)
        addition = tl.load(added + row * SIZE + i, inside)
        tl.store(entering + row * SIZE + i, state, inside)
        state = decay * state + addition
    tl.store(final + batch * SIZE + i, state, inside)
