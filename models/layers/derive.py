"""Traces a layer's `forward` on one token, and adds the recorded ops to a decoding program.

That is only right if every later call would run the same ops, so a layer that is hooked or has side effects is refused.
"""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from ...kernels.runtime.selfcheck import summary
from ...kernels.step import Program, Recording, can_run, record
from ...kernels.tracing import Untraceable, explain
from .linear import is_plain
from .mixer import Mixer

# What a built-in module computes follows from its attributes alone, so its recording is cached for as long as its stack
# lives. A user's module may also read globals, so its recording is reused only within one program.
_RECORDINGS: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Recording]] = weakref.WeakKeyDictionary()
_MAX_RECORDINGS = 64  # per stack, over all batch sizes
_TORCH_ATTRIBUTES = vars(nn.Module()).keys() - {"training"}


class Deriver:
    """Adds layers of one stack to one program. Layers that differ only in their weights' values are recorded once."""

    def __init__(self, stack: nn.Module, program: Program) -> None:
        self.program, self._stack_cache, self._program_cache = (
            program,
            _RECORDINGS.setdefault(stack, {}),
            dict[Hashable, Recording](),
        )
        if len(self._stack_cache) > _MAX_RECORDINGS:
            self._stack_cache.clear()

    def add(
        self, roots: Sequence[nn.Module], function: Callable[..., Sequence[Tensor]], buffers: Sequence[Tensor],
        key: Hashable, extras: Any = None,
    ) -> Sequence[Tensor]:  # fmt: skip
        """As `kernels.step.record`, for a function that calls the modules `roots`. Raises `Untraceable`.

        `key` must cover whatever else the function depends on.
        """
        modules = [module for root in roots for module in root.modules()]
        user_modules = [module for module in modules if not _is_built_in(module)]
        weights = [x for m in modules for x in (*m._parameters.values(), *m._buffers.values()) if x is not None]
        if not all(is_plain(module, type(module)) for module in modules):
            raise Untraceable("it is hooked or patched")
        if user_modules:
            for part in (*roots, *(part for module in modules if _is_built_in(module) for part in module.children())):
                if part in user_modules and not isinstance(part, Mixer) and part is not getattr(roots[0], "mlp", None):
                    raise Untraceable(f"it has a {type(part).__name__} where decoding expects one of longzoo's modules")
        if not can_run(*(x for x in weights if x.is_floating_point())):
            raise Untraceable("its weights are not all plain, contiguous and of at most 32 bits")

        p = self.program
        cache = self._program_cache if user_modules else self._stack_cache
        shapes = tuple((x.shape, x.stride(), x.dtype, x.requires_grad) for x in (*buffers, *weights))
        key = key, p.device, p.backend, shapes, *map(_cache_key, modules)
        if (recording := cache.get(key)) is None:
            try:
                with _forbid_mutation(user_modules):
                    recording = record(p, function, buffers, weights, trusted=not user_modules)
            except Exception as error:  # a mistake in the layer itself is raised again when it is called
                raise Untraceable(explain(error) if isinstance(error, Untraceable) else summary(error)) from error
            if recording.reusable:
                cache[key] = recording
        p.recycle()
        return recording.replay(p, buffers, weights, extras)


def _is_built_in(module: nn.Module) -> bool:
    return type(module).__module__.startswith("longzoo.")


def _cache_key(module: nn.Module) -> tuple[Any, ...]:
    """Everything about a module that its `forward` can depend on, except the values of its weights."""
    attributes = [(name, value) for name, value in vars(module).items() if name not in _TORCH_ATTRIBUTES]
    members = [
        (name, x is None)
        for group in (module._parameters, module._buffers, module._modules)
        for name, x in group.items()
    ]
    return type(module), type(module).forward, _hashable(attributes), tuple(members)


class _ByIdentity:
    """Makes any object usable in a cache key, where it is compared by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


def _hashable(value: Any) -> Hashable:
    if isinstance(value, tuple | list | dict):
        return tuple(map(_hashable, value.items() if isinstance(value, dict) else value))
    if isinstance(value, Tensor):
        return value.shape if value.is_meta else _ByIdentity(value)
    try:
        hash(value)
    except TypeError:
        return _ByIdentity(value)
    return value  # type: ignore[no-any-return]


@contextlib.contextmanager
def _forbid_mutation(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Raises if a module changes its attributes, which a replay would not do. The changes are undone either way."""

    def identities(container: list[Any] | dict[Any, Any]) -> list[int]:
        return list(map(id, container.values() if isinstance(container, dict) else container))

    containers = [x for module in modules for x in (vars(module), *vars(module).values()) if isinstance(x, list | dict)]
    copies = [x.copy() for x in containers]
    try:
        yield
    finally:
        changed = [(x, copy) for x, copy in zip(containers, copies, strict=True) if identities(x) != identities(copy)]
        for x, copy in changed:
            x.clear()
            (x.update if isinstance(x, dict) else x.extend)(copy)
    if changed:
        raise Untraceable("its forward changes its own attributes")
