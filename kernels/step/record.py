"""Derives a program from ordinary PyTorch code, by running the code once on a token that has no values.

Each op that the code dispatches becomes ops of the program, and what it returns is the buffer that those will fill.
Whatever depends on the weights alone is computed now, once.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _pop_mode_temporarily

from ..runtime.backend import assuming
from ..tracing import Operand, Tracer, Untraceable
from .one_token import FORMS
from .op import Op, Program
from .recording import Computation, Recording


class _Overwritten(Exception):
    """The code read a state after an op had been allowed to update it in place."""


def record(
    like: Program, function: Callable[..., Sequence[Tensor]], buffers: Sequence[Tensor], weights: Sequence[Tensor],
    trusted: bool,
) -> Recording:  # fmt: skip
    """What `function(recorder, *buffers)` does, for a program such as `like`. Raises `Untraceable`.

    The buffers are contiguous float32. The function gives the next value of each, which is written back to it, and
    then any other results. `trusted` code is known not to read the values of its `weights` in Python.
    """
    try:
        return Recorder(like, in_place=True).run(function, buffers, weights, trusted)
    except _Overwritten:
        return Recorder(like, in_place=False).run(function, buffers, weights, trusted)


class _Exports(TorchFunctionMode):
    """Notices the ways of reading a tensor's values that torch does not dispatch."""

    seen = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= getattr(function, "__name__", "") in ("tolist", "numpy", "__array__", "__dlpack__", "data_ptr")
        return function(*args, **kwargs or {})


class Recorder(Tracer):
    """Most variables are the program's buffers themselves. The others stand for a buffer: those that the code expects
    to be booleans or integers, and the results of ops that work in place.
    """

    def __init__(self, like: Program, in_place: bool) -> None:
        super().__init__()
        self.program, self.in_place = Program(like.rows, 1, like.device, like.backend), in_place
        self._behind: dict[torch.UntypedStorage, Tensor | None] = {}  # None once the buffer holds something else
        self._arguments: set[torch.UntypedStorage] = set()
        self._computations: list[Computation] = []
        self._read: set[torch.UntypedStorage] = set()  # the constants that ops of the program read
        self._trusted = self._reusable = True

    def run(
        self, function: Callable[..., Sequence[Tensor]], buffers: Sequence[Tensor], weights: Sequence[Tensor],
        trusted: bool,
    ) -> Recording:  # fmt: skip
        self._trusted, self.float_types = trusted, {torch.float32, *(x.dtype for x in weights if x.is_floating_point())}
        buffers = [torch.empty_like(x) for x in buffers]
        self._arguments = {x.untyped_storage() for x in buffers}
        arguments, exports = self.wrap([self.variable(x) for x in buffers]), _Exports()
        # Below autograd, an op such as `linear` arrives whole. The assumed backend sends our kernels' ops here too.
        below_autograd = torch._C._AutoDispatchBelowADInplaceOrView()
        with torch.no_grad(), below_autograd, assuming("step"), contextlib.nullcontext() if trusted else exports, self:
            returned = function(self, *arguments)
        results = [self.read(x) for x in returned]
        if any(new.shape != old.shape for new, old in zip(results, buffers, strict=False)):
            raise Untraceable("its state changes shape")
        # A result that lies in an argument is moved aside first, since that argument may be the next to be written.
        changed = [(old, new) for old, new in zip(buffers, results, strict=False) if not old.is_set_to(new)]
        for old, new in [(old, self._aside(new)) for old, new in changed]:
            self.program.apply("copy", new, out=old)
        reusable = self._reusable and not exports.seen  # or else it keeps its constants as they are now
        recording = Recording(
            self.program, buffers, weights, self._computations if reusable else [], results[len(buffers) :]
        )
        recording.reusable &= reusable
        return recording

    def _aside(self, x: Tensor) -> Tensor:
        return self.program.apply("copy", x) if x.untyped_storage() in self._arguments else x

    def compute(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._computations.append(Computation(function, args, kwargs, function(*args, **kwargs)))
        return self._computations[-1].result

    def literal(self, made: Tensor) -> Tensor:
        self._reusable &= self._trusted  # its numbers may have been read from the weights
        return self.compute(lambda: made)  # type: ignore[no-any-return]

    def change_constant(self, target: Tensor, value: Tensor) -> bool:
        self._reusable = False
        return target.untyped_storage() not in self._read and super().change_constant(target, value)

    def by_hand(self, function: Callable[..., None], *operands: Any) -> None:
        """Leaves it to `function(program, extras, *operands)` to add ops, each time that the recording is replayed."""
        self.program.stages[-1].append(Op("by_hand", 0, 0, (function, *operands)))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Torch's ops run as usual, for code that calls the recorder's own methods."""
        with _pop_mode_temporarily():
            yield

    def variable(self, buffer: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """The contiguous `buffer` as a variable, or with a `dtype` a new variable that stands for it."""
        if dtype is not None:
            stand_in = torch.empty(buffer.shape, dtype=dtype, device=buffer.device)
            self._behind[stand_in.untyped_storage()], buffer = buffer, stand_in
        torch._C._set_throw_on_mutable_data_ptr(buffer)  # or a C++ extension could compute with it, unseen
        self.variables[buffer.untyped_storage()] = buffer
        return buffer

    def unknown(self, x: Tensor | None) -> Any:
        """A variable like `x` that the program has no buffer for, so that code which reads it is not derived."""
        if x is not None:
            x = self.variable(torch.empty_like(x))
            self._behind[x.untyped_storage()] = x
        return self.wrap(x)

    def read(self, x: Any) -> Any:
        """What an op of the program can read for `x`: a view of a buffer, a constant of floats, a number or None."""
        if not isinstance(x, Tensor):
            return x
        if (memory := x.untyped_storage()) in self._behind:
            if (buffer := self._behind[memory]) is None:
                raise _Overwritten
            if buffer.untyped_storage() is memory:
                raise Untraceable("it reads the ids")
            return buffer.as_strided(x.shape, x.stride(), x.storage_offset())
        if memory in self.variables:
            return x
        if x.dtype == torch.float64 or x.is_complex():
            raise Untraceable(f"it computes in {x.dtype}")
        self._read.add(memory)
        if x.is_floating_point() and x.device == self.program.device:
            return x
        return self.compute(Tensor.to, x, self.program.device, torch.float32)

    def dense(self, x: Tensor, axes: int = 1) -> Tensor:
        """`read(x)` in float32, with its last `axes` axes contiguous."""
        readable = self.read(x)
        sizes, strides = readable.shape[readable.dim() - axes :], readable.stride()[readable.dim() - axes :]
        packed = all(size == 1 or strides[i] == math.prod(sizes[i + 1 :]) for i, size in enumerate(sizes))
        return readable if packed and readable.dtype == torch.float32 else self.program.apply("copy", readable)

    def state(self, x: Tensor | None, *shape: int) -> tuple[Tensor, Tensor]:
        """A buffer that holds `x`, or zeros, for an op to change in place; and the variable of the op's result."""
        if x is None:
            buffer = self.program.apply("copy", 0.0, out=self.program.buffer(*shape))
        elif self._can_overwrite(x):
            buffer, self._behind[x.untyped_storage()] = self.read(x), None
            return buffer, self.variable(buffer, torch.float32)
        else:
            buffer = self.program.apply("copy", self.read(x))
        return buffer, self.variable(buffer)

    def _can_overwrite(self, x: Tensor) -> bool:
        whole = self.variables.get(x.untyped_storage())
        return self.in_place and whole is not None and x.numel() == whole.numel() and x.is_contiguous()

    def lower(self, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._reusable &= not name.startswith("index")  # another layer may have other values in its index
        form = FORMS.get(f"{op.namespace}.{name}")
        if form is not None and (result := form(self, *args, **kwargs)) is not NotImplemented:
            return result
        return super().lower(op, name, args, kwargs)

    def elementwise(
        self, function: str, operands: Sequence[Operand], shape: Sequence[int], dtype: torch.dtype
    ) -> Tensor:
        inputs = [self.read(x) for x in operands]
        if function == "addcmul" and self._is_write_to_state(inputs, shape):  # a copy would make it twice as slow
            out, result = self.state(operands[0])  # type: ignore[arg-type]
        else:
            out = self.program.buffer(*shape)
            result = self.variable(out, None if dtype.is_floating_point else dtype)
        self.program.apply(function, *inputs, out=out)
        return result

    def _is_write_to_state(self, inputs: Sequence[Any], shape: Sequence[int]) -> bool:
        """Whether the first input is an argument of the result's shape, which no other input looks at."""
        first, *others = (x.untyped_storage() if isinstance(x, Tensor) else None for x in inputs)
        return first in self._arguments and first not in others and inputs[0].shape == tuple(shape)

    def reduce(self, kind: str, x: Tensor, axes: Sequence[int]) -> Tensor:
        result, shape = self.dense(x, x.dim()) if axes else self.program.apply("copy", self.read(x)), list(x.shape)
        for axis in axes:
            result = self.program.reduce(kind, result.view(math.prod(shape[:axis]), shape[axis], -1))
            shape[axis] = 1
        return self.variable(result.view(shape))

    def rearrange(self, move: Callable[..., Tensor], sources: Sequence[Tensor]) -> Tensor:
        """The sources are laid end to end after a zero, and one gather picks from them."""
        line = self.program.buffer(1 + sum(x.numel() for x in sources))
        self.program.apply("copy", 0.0, out=line[:1])
        numbers = torch.arange(len(line), dtype=torch.int32, device=line.device)
        sizes = [1, *(x.numel() for x in sources)]
        for part, x in zip(line.split(sizes)[1:], sources, strict=True):
            self.program.apply("copy", self.read(x), out=part.view(x.shape))
        index = move(*(part.view(x.shape) for part, x in zip(numbers.split(sizes)[1:], sources, strict=True)))
        dtype = None if any(x.is_floating_point() for x in sources) else sources[0].dtype
        return self.variable(self.program.gather(line, self.compute(index.contiguous)), dtype)

    def assign(self, target: Tensor, value: Operand) -> None:
        if (memory := target.untyped_storage()) not in self.variables:  # each run must start from the constant again
            whole = self.constants[memory]
            if not whole.is_contiguous():
                raise Untraceable("it changes a transposed constant in place")
            self.variables[memory], self._behind[memory] = whole, self.program.apply("copy", self.read(whole))
        self.program.apply("copy", self.read(value), out=self.read(target))
