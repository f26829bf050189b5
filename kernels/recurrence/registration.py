"""Every generated recurrence as one registered op, which is what autograd, checkpointing and `torch.compile` see.

The op names its step by a *handle*. Its results are the outputs and the final states and then, if `save` is true, the
checkpoints and the number of the step that ran, for backward.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime import define
from ..runtime.registration import refuse_second_order
from .traced import STEPS, TracedStep

# What a step closes over may change after it was compiled, so a compiled call looks its step up each time that it runs.
_LOOK_UPS: dict[str, Callable[[], TracedStep]] = {}


def handle_of(step: TracedStep, look_up: Callable[[], TracedStep] | None = None) -> str:
    """It holds the graph's digest, because torch's cache of compiled code outlives the numbers in it."""
    handle = f"{step.number}:{step.digest}"
    if look_up is not None:
        _LOOK_UPS[handle := f"{handle}:{len(_LOOK_UPS)}"] = look_up
    return handle


def step_of(handle: str) -> TracedStep:
    return STEPS[int(handle.partition(":")[0])]


def _forward(
    backend: str, handle: str, inputs: Sequence[Tensor], reset: Tensor | None, mask: Tensor | None, save: bool
) -> list[Tensor]:
    step = _LOOK_UPS[handle]() if handle in _LOOK_UPS else step_of(handle)
    if step.output_shapes != step_of(handle).output_shapes:
        raise RuntimeError("the shapes of a step's outputs have changed since it was compiled")
    results = step.forward(backend, inputs, reset, mask, save)
    return [*results, torch.tensor(step.number, device="cpu")] if save else results


def _fake_forward(backend: str, handle: str, inputs: Sequence[Tensor], reset: Any, mask: Any, save: bool) -> Any:
    groups = step_of(handle).allocate(inputs, save, lambda shape, dtype: inputs[0].new_empty(shape, dtype=dtype))
    results = [x for group in groups for x in group]
    return [*results, inputs[0].new_empty((), dtype=torch.int64, device="cpu")] if save else results


def _backward(
    backend: str, inputs: Sequence[Tensor], reset: Tensor | None, mask: Tensor | None,
    upstream: Sequence[Tensor | None], saved: Sequence[Tensor],
) -> list[Tensor]:  # fmt: skip
    return STEPS[int(saved[-1])].backward(backend, inputs, reset, mask, upstream, saved[:-1])


def _fake_backward(backend: str, inputs: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs]


def _setup(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.backend, handle, tensors, reset, mask, _ = inputs
    step = step_of(handle)
    count = len(step.output_shapes) + len(step.graph.inputs["state"])
    ctx.inputs, ctx.results = len(tensors), count
    ctx.set_materialize_grads(False)  # or autograd would fill a tensor of zeros for each checkpoint
    ctx.mark_non_differentiable(*output[count:])
    ctx.save_for_backward(reset, mask, *tensors, *output[count:])


def _differentiate(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Any, ...]:
    refuse_second_order("recurrence")
    reset, mask, *stored = ctx.saved_tensors
    inputs, saved = stored[: ctx.inputs], stored[ctx.inputs :]
    results = _BACKWARD(ctx.backend, inputs, reset, mask, gradients[: ctx.results], saved)
    of_floats = [dx if x.is_floating_point() else None for dx, x in zip(results, inputs, strict=True)]
    return None, None, of_floats, None, None, None


_INPUTS = "Tensor[] inputs, Tensor? reset, Tensor? mask"
RECURRENCE = define(
    "recurrence", f"(str backend, str handle, {_INPUTS}, bool save) -> Tensor[]", _forward, _fake_forward
)
_BACKWARD = define(
    "recurrence_backward",
    f"(str backend, {_INPUTS}, Tensor?[] upstream, Tensor[] saved) -> Tensor[]",
    _backward,
    _fake_backward,
)
torch.library.register_autograd(RECURRENCE, _differentiate, setup_context=_setup)
