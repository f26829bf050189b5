"""A recorded layer with its tensors taken out, so that it can be put into any program, with any weights of that shape.

Recording a layer takes longer than decoding a token of a small model, and a stack has many layers of one kind.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .op import Op, Program


class View(NamedTuple):
    """A tensor, as a view of one of a recording's sources."""

    source: int
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int


class Computation(NamedTuple):
    """A call that the recorded code made on constants alone, such as `A_log.exp()`."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any


class Recording:
    """Its sources are numbered: the arguments, the weights, the buffers, and then the constants as they were met.

    It is not `reusable` if the code read anything that might differ with other weights and can't be computed again.
    """

    def __init__(
        self, program: Program, arguments: Sequence[Tensor], weights: Sequence[Tensor],
        computations: Sequence[Computation], results: Sequence[Tensor],
    ) -> None:  # fmt: skip
        self.reusable, self.buffer_shapes = True, [x.shape for x in program.buffers.values()]
        self._sources: dict[torch.UntypedStorage, list[tuple[int, Tensor]]] = {}  # weights may share their memory
        self._count, self._fixed = 0, dict[int, Tensor]()  # the constants that are the same whatever the weights
        for x in (*arguments, *weights, *program.buffers.values()):
            self._add(x)
        for x in program.numbers.values():
            self._fixed[self._add(x)] = x
        self._computations: list[Computation] = []  # each with the numbers of its results in place of those
        for function, args, kwargs, result in computations:
            args, keywords, made = self._to_views(args), self._to_views([*kwargs.values()]), _tensors(result)
            if all(view.source in self._fixed for view in _views([args, keywords])):
                self._fixed |= {self._add(x): x for x in made}
            elif made and torch.Tag.dynamic_output_shape not in getattr(function, "tags", ()):
                kwargs = dict(zip(kwargs, keywords, strict=True))
                self._computations.append(Computation(function, args, kwargs, [self._add(x) for x in made]))
            else:  # Python has seen a weight's value
                self.reusable = False
        self.ops = [op._replace(operands=self._to_views(op.operands)) for op in program.stages[0]]
        self.results = self._to_views(results)
        self._sources.clear()

    def replay(
        self, program: Program, arguments: Sequence[Tensor], weights: Sequence[Tensor], extras: Any = None
    ) -> Sequence[Tensor]:
        """Adds the ops to `program`, and gives the results' buffers. `extras` goes to the ops written by hand."""
        sources = dict(enumerate((*arguments, *weights, *(program.buffer(*shape) for shape in self.buffer_shapes))))
        sources |= self._fixed

        def bound(value: Any) -> Any:
            if type(value) is View:
                source = sources[value.source]
                return source.as_strided(value.shape, value.strides, source.storage_offset() + value.offset)
            return type(value)(map(bound, value)) if type(value) in (list, tuple) else value

        with torch.no_grad():
            for function, args, kwargs, numbers in self._computations:
                made = function(*bound(args), **{name: bound(value) for name, value in kwargs.items()})
                sources.update(zip(numbers, _tensors(made), strict=True))
            for name, units, work, operands in self.ops:
                if name == "by_hand":
                    operands[0](program, extras, *bound(operands[1:]))
                else:
                    program.stages[-1].append(Op(name, units, work, bound(operands)))
            return bound(self.results)  # type: ignore[no-any-return]

    def _add(self, source: Tensor) -> int:
        self._sources.setdefault(source.untyped_storage(), []).append((self._count, source))
        self._count += 1
        return self._count - 1

    def _to_views(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._to_views, value))
        if not isinstance(value, Tensor):
            return value
        start, found = int(value.storage_offset()), self._sources.get(value.untyped_storage(), [])
        if len(found) > 1:
            found = [(number, x) for number, x in found if 0 <= start - x.storage_offset() < x.numel()]
        if len(found) == 1 and found[0][1].dtype == value.dtype:
            return View(found[0][0], value.shape, value.stride(), start - int(found[0][1].storage_offset()))
        self.reusable, self._fixed[self._count], self._count = False, value, self._count + 1
        return View(self._count - 1, value.shape, value.stride(), 0)


def _tensors(result: Any) -> list[Tensor]:
    return [x for x in (result if isinstance(result, tuple | list) else [result]) if isinstance(x, Tensor)]


def _views(value: Any) -> list[View]:
    if type(value) in (list, tuple):
        return [view for part in value for view in _views(part)]
    return [value] if type(value) is View else []
