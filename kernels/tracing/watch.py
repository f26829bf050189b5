"""Watches the ops that torch dispatches, and tells variables from constants.

A *variable* is a tensor that depends on the traced code's arguments. It has real memory but no meaningful values, so
torch itself works out every view of it. An op on constants alone simply runs. Any other op goes to `lower`.
"""

import functools
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Operand = Tensor | float

# These look only at the shape, type and device of a tensor.
_SHAPE_ONLY = {f"{kind}_like" for kind in ("empty", "zeros", "ones", "full")}
_SHAPE_ONLY |= {f"new_{kind}" for kind in ("empty", "empty_strided", "zeros", "ones", "full")}
_READS_VALUES = "it reads a tensor's value in Python, as `if` and `.item()` do; use torch.where"


class Untraceable(Exception):
    """The code does something that a kernel can't repeat. The message says what."""


def explain(error: Untraceable, function: Any = None) -> str:
    """The reason, with the innermost line of traced code that led to it, or else with `function`'s first line."""
    package = Path(__file__).parents[2]
    machinery = tuple(map(str, (Path(torch.__file__).parent, package / "kernels", package / "models" / "layers")))
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(machinery) and not _is_standard(frame.filename):
            return f"{error} ({frame.filename}, line {frame.lineno}{f': {frame.line}' if frame.line else ''})"
    code = getattr(function, "__code__", None)
    return f"{error} (in the step at {code.co_filename}, line {code.co_firstlineno})" if code else str(error)


def _is_standard(file: str) -> bool:
    return file.startswith(sysconfig.get_path("stdlib")) and "site-packages" not in file


class Variable(Tensor):
    """What traced code gets to hold. It refuses the ways of reading values that torch does not dispatch."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Untraceable(_READS_VALUES)

    item = tolist = numpy = data_ptr = __bool__ = __float__ = __int__ = __index__ = __dlpack__ = _refuse

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        raise Untraceable("it prints a tensor")


class Facts(NamedTuple):
    """What the dispatcher knows about an op."""

    name: str
    is_view: bool
    writes: bool  # whether it changes an argument's values
    is_random: bool


@functools.cache
def facts(op: Any) -> Facts:
    reshapes_in_place = torch.Tag.inplace_view in op.tags
    name = op.overloadpacket.__name__
    is_view = op.is_view or reshapes_in_place or name == "_unsafe_view"
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return Facts(name, is_view, op._schema.is_mutable and not reshapes_in_place, is_random)


class Watcher(TorchDispatchMode):
    """A subclass writes `lower`, `assign` and `accept`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.variables: dict[torch.UntypedStorage, Tensor] = {}  # the whole tensor that each one's views look at
        self.constants: dict[torch.UntypedStorage, Tensor] = {}  # the same for constants that the code has made

    def lower(self, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of an op that reads a variable and changes nothing."""
        raise NotImplementedError

    def assign(self, target: Tensor, value: Operand) -> None:
        """`target.copy_(value)`, where the target may be a view, and may have been a constant until now."""
        raise NotImplementedError

    def accept(self, outsider: Tensor) -> None:
        """Raise if the code must not read this tensor, which is neither an argument nor of its own making."""

    def compute(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Makes a constant from other constants. With no arguments, the function's result depends on no value."""
        return function(*args, **kwargs)

    def literal(self, made: Tensor) -> Tensor:
        """A constant that the code has made from Python's numbers."""
        return made

    def change_constant(self, target: Tensor, value: Tensor) -> bool:
        """`target.copy_(value)` for two constants, if it can simply be done."""
        target.copy_(value)
        return True

    def is_variable(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.untyped_storage() in self.variables

    def wrap(self, result: Any) -> Any:
        """`result` as the traced code may hold it."""
        if isinstance(result, tuple | list):
            return (list if isinstance(result, list) else tuple)(map(self.wrap, result))
        if type(result) is Tensor and result.untyped_storage() in self.variables:
            return Tensor._make_subclass(Variable, result)
        if isinstance(result, Tensor):
            self.constants.setdefault(result.untyped_storage(), result)
        return result

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes a second

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        (name, is_view, writes, is_random), kwargs = facts(op), kwargs or {}
        if is_random:  # so is an op such as dropout even where it is switched off, which its parts reveal
            with self:
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
            raise Untraceable(f"{name} may draw random numbers; draw them outside, and pass them in")
        if name == "lift_fresh":  # the result of torch.tensor(...)
            return self.wrap(self.literal(args[0]))
        if name in _SHAPE_ONLY or name.startswith("empty"):
            made = op(*args, **kwargs)
            return self.wrap(self.compute(made.zero_ if "empty" in name else lambda: made))
        varies = op.namespace == "longzoo"  # our kernels can't run in the middle of a trace
        for argument in (*args, *kwargs.values()):
            for x in argument if isinstance(argument, tuple | list) else (argument,):
                if isinstance(x, complex) or (isinstance(x, Tensor) and x.is_complex()):
                    raise Untraceable("it uses complex numbers; keep the real and imaginary parts apart")
                if isinstance(x, Tensor):
                    if (memory := x.untyped_storage()) in self.variables:
                        varies = varies or x.numel() > 0
                    elif memory not in self.constants:
                        self.accept(x)
        if writes:
            return self._write(op, name, args, kwargs)
        is_view = is_view and op is not torch.ops.aten.narrow.Tensor  # which reads where to start from a tensor
        if is_view and _shares_memory(result := op(*args, **kwargs), args[0]):  # reshape and `to` may have copied
            if varies and isinstance(result, Tensor) and result.dtype != args[0].dtype:
                raise Untraceable(f"{name} reads a tensor's memory as {result.dtype}")
            return self.wrap(result) if varies else result
        if not varies:
            return self.wrap(self.compute(op, *args, **kwargs))
        if name in ("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose"):
            raise Untraceable(_READS_VALUES)
        return self.wrap(self.lower(op, name, args, kwargs))

    def _write(self, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """An op in place is the plain op, and then an assignment."""
        plain = getattr(getattr(torch.ops.aten, name[:-1], None), op._overloadname, None)
        if not name.endswith("_") or plain is None:
            raise Untraceable(f"{op} changes a tensor in place, which is not supported")
        if (memory := args[0].untyped_storage()) not in self.variables and memory not in self.constants:
            raise Untraceable(f"{name} changes a tensor that outlives the call")
        value = self.__torch_dispatch__(plain, (), args, kwargs)
        if memory in self.variables:
            self.assign(args[0], value)
        elif self.is_variable(value) or not self.change_constant(args[0], value):
            self.assign(args[0], value)
            self.constants[memory].__class__ = Variable
        return args[0]  # type: ignore[no-any-return]


def _shares_memory(result: Any, source: Tensor) -> bool:
    views = result if isinstance(result, tuple | list) else (result,)
    return not views or views[0].untyped_storage() is source.untyped_storage()
