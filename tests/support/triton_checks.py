"""Running Triton kernels in tests: on a GPU if one was asked for, otherwise in a stricter and quicker interpreter.

The stock interpreter notices neither a stray address, nor two programs that write one cell, nor a wrapped int32.
The patches here, which touch its private parts, make each of those an error.
"""

import builtins
import contextlib
import functools
import sys

import numpy as np
import pytest
import torch
from op_checks import assert_matches

from longzoo.kernels.runtime.selfcheck import TOLERANCE

triton = pytest.importorskip("triton")
tl = triton.language
interpreter = pytest.importorskip("triton.runtime.interpreter")

INTERPRETED = bool(triton.knobs.runtime.interpret)
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
DTYPES = list(TOLERANCE)
interpreter_only = pytest.mark.skipif(not INTERPRETED, reason="it inspects the interpreter")


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def on_triton(function, **options):
    """`function` on the Triton backend, taking and returning CPU tensors."""

    def moved(tensor):
        if DEVICE.type == "cpu" or 0 in tensor.stride():
            return tensor.to(DEVICE)
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=DEVICE).copy_(tensor)

    def call(**inputs):
        result = function(**{name: moved(tensor) for name, tensor in inputs.items()}, **options, backend="triton")
        return tuple(output.cpu() for output in (result if isinstance(result, tuple) else [result]))

    return call


def assert_agrees(function, inputs, layout="contiguous", dtype=None, **options):
    """Outputs and every gradient equal the reference's in float64.

    Each is held to the tolerance of its own type, or to that of `dtype` where matmuls round their operands to it.
    """
    reference = functools.partial(function, **options, backend="reference")
    assert_matches(on_triton(function, **options), reference, inputs, layout, TOLERANCE.get(dtype))


class Watch:
    """What the kernels did. With `dry` set they run without memory: loads give zeros and stores are dropped."""

    def __init__(self):
        self.launches = []  # (kernel, programs)
        self.dry = False
        self.furthest = 0  # byte offset, in a dry run
        self.extents, self.writes = [], []

    @property
    def kernels(self):
        return [name for name, _ in self.launches]

    def begin(self, executor, arguments, keywords):
        (programs,) = executor.grid
        assert 0 < programs < 2**31
        self.launches.append((executor.fn.__name__, programs))
        tensors = list(_tensors((*arguments, *keywords.values())))
        assert self.dry or {tensor.device for tensor in tensors} == {DEVICE}, "a tensor is on another device"
        self.extents, self.writes = list(map(_extent, tensors)), []
        return arguments, keywords

    def access(self, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            assert any(start <= low and high <= last for start, last in self.extents), "an address is out of bounds"
            self.furthest = max(self.furthest, high)
        return addresses

    def end(self):
        if self.writes and not self.dry:  # tensors without memory all start at 0
            addresses = np.concatenate([cells for _, cells in self.writes])
            programs = np.repeat([program for program, _ in self.writes], [len(cells) for _, cells in self.writes])
            order = addresses.argsort()
            clash = (np.diff(addresses[order]) == 0) & (np.diff(programs[order]) != 0)
            assert not clash.any(), f"two programs of {self.kernels[-1]} write the same cell"


@pytest.fixture(autouse=True)
def watch(monkeypatch):
    """Seeds torch, fills new tensors with NaN, and patches the interpreter. Test modules import it."""
    torch.manual_seed(0)
    seen = Watch()
    if INTERPRETED:
        _guard(monkeypatch, seen)
        repair(monkeypatch)
        monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
        torch._C._set_deterministic_algorithms(True)
    with np.errstate(all="ignore"):
        yield seen
    torch._C._set_deterministic_algorithms(False)


@contextlib.contextmanager
def only_the_ends(inside_kernels):
    """Long grids, and long loops too if `inside_kernels`, keep just their first and last few turns."""

    def short_range(*bounds):
        turns = builtins.range(*bounds)
        return turns if len(turns) <= 16 else [turns[0], *turns[-1 if inside_kernels else -8 :]]

    def int32_range(*bounds):
        return [tl.tensor(interpreter.interpreter_builder.get_int32(turn), tl.int32) for turn in short_range(*bounds)]

    with pytest.MonkeyPatch.context() as patch:
        for name, module in list(sys.modules.items()):
            if name.startswith(("longzoo.kernels.", "triton.language.standard")) and hasattr(module, "jit"):
                patch.setitem(vars(module), "range", int32_range if inside_kernels else builtins.range)
        patch.setitem(vars(interpreter), "range", short_range)
        yield


def _tensors(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _tensors(argument)
        elif isinstance(argument, torch.Tensor) and argument.numel():
            yield argument


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size()


def _guard(patch, seen):
    Builder, Executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    load, store, binary = Builder.create_masked_load, Builder.create_masked_store, Builder.binary_op

    def checked_load(self, pointers, mask, other, *rest):
        seen.access(pointers, mask)
        if seen.dry:
            mask, other = interpreter.TensorHandle(np.zeros_like(mask.data), tl.int1), None
        elif other is None and mask.data.size > 1 and pointers.get_element_ty() == tl.float32:  # undefined on a GPU
            other = interpreter.TensorHandle(np.full(pointers.data.shape, np.nan, np.float32), tl.float32)
        return load(self, pointers, mask, other, *rest)

    def checked_store(self, pointers, value, mask, *rest):
        seen.writes.append((self.grid_idx[0], seen.access(pointers, mask)))
        return None if seen.dry else store(self, pointers, value, mask, *rest)

    def checked_binary(self, left, right, operation):
        result = binary(self, left, right, operation)
        if result.dtype == tl.int32 and operation in (np.add, np.subtract, np.multiply):
            assert (result.data == operation(left.data.astype(np.int64), right.data)).all(), "an int32 wrapped"
        return result

    patch.setattr(Builder, "create_masked_load", checked_load)
    patch.setattr(Builder, "create_masked_store", checked_store)
    patch.setattr(Builder, "binary_op", checked_binary)
    patch.setattr(Executor, "_init_args_hst", lambda self, arguments, keywords: seen.begin(self, arguments, keywords))
    patch.setattr(Executor, "_restore_args_dev", lambda *_: seen.end())


def repair(patch):
    """Round to bfloat16 as hardware does, skip needless work, and let Triton 3.6 loop under numpy 2.4."""
    cast, patch_tensor = interpreter.InterpreterBuilder.cast_impl, interpreter._patch_lang_tensor

    def rounding_cast(self, source, target):
        if (source.dtype.scalar, target.scalar) == (tl.bfloat16, tl.float32):
            return interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        if (source.dtype.scalar, target.scalar) == (tl.float32, tl.bfloat16):
            return interpreter.TensorHandle(
                torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16
            )
        return cast(self, source, target)

    def with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    patch_lang, builder = interpreter._patch_lang, interpreter.interpreter_builder

    def patch_lang_once(function):
        """At launch, for the kernel and for Triton's own helpers, rather than at every call of one."""
        scope = patch_lang(function)
        scope._changes += patch_lang(tl.standard.cdiv.fn)._changes
        return scope

    patch.setattr(interpreter.InterpreterBuilder, "cast_impl", rounding_cast)
    patch.setattr(interpreter, "_patch_lang_tensor", with_index)
    patch.setattr(interpreter, "_patch_lang", patch_lang_once)
    patch.setattr(interpreter.InterpretedFunction, "__call__", lambda self, *a, **k: self.rewrite()(*a, **k))
    patch.setattr(builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False))
