"""Backpropagation through time: the exact gradient of a row that is too long for memory.

The row is cut into windows. A first pass reads them in order without gradients, and keeps only the states between them.
A second pass recomputes one window at a time, last first, and hands the gradient of each window's entering state back
to the window before it. Memory is that of one window, and the cost is one more forward pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..models.base import LanguageModel, Output, check_shapes
from ..models.errors import ModelError
from ..models.state import detach, map_tensors, tensors


def backward_windows(
    model: nn.Module,
    input_ids: Tensor,
    targets: Tensor,
    window: int,
    state: Any = None,
    *,
    reset: Tensor | None = None,
    scale: float = 1.0,
    backward: Callable[[Tensor], object] = Tensor.backward,
) -> Output:
    """Add to each parameter the gradient of `scale` times the summed loss of one pass over the whole rows.

    `model`, which may be wrapped, needs a state of fixed size. `backward` is called once per window. Returns the final
    state, the summed loss and its count, all detached. The layers' own losses are in the gradient, but not in that sum.
    """
    if window < 1:
        raise ModelError(f"window must be at least 1 token, not {window}")
    check_shapes(input_ids.shape, targets=targets, reset=reset)
    spans = [slice(start, start + window) for start in range(0, max(1, input_ids.shape[-1]), window)]
    inner, device = next(part for part in model.modules() if isinstance(part, LanguageModel)), input_ids.device
    if len(spans) > 1:
        if not inner.fixed_state:
            raise ModelError(f"backward_windows needs a state of fixed size, and this {inner.family} model's grows")
        state = inner.zero_state(len(input_ids), device) if state is None else state
    loss_sum, count = torch.zeros((), dtype=torch.float64, device=device), input_ids.new_zeros(())

    def read(index: int, entering: Any, **options: Any) -> Any:
        span = spans[index]
        return model(input_ids[:, span], entering, reset=None if reset is None else reset[:, span], **options)

    def advance(index: int, entering: Any) -> Any:
        return read(index, entering, last_only=True).state

    def score(index: int, entering: Any) -> tuple[Tensor, Any]:
        output = read(index, entering, targets=targets[:, spans[index]])
        loss_sum.add_(output.loss_sum.detach())
        count.add_(output.count)
        of_layers = output.reports.losses.values() if output.reports else ()
        return sum(of_layers, output.loss_sum) * scale, output.state

    final = backward_through_time(len(spans), state, advance, score, backward, device)
    return Output(None, final, loss_sum, count)


def backward_through_time(
    windows: int,
    state: Any,
    advance: Callable[[int, Any], Any],
    score: Callable[[int, Any], tuple[Tensor, Any]],
    backward: Callable[[Tensor], object],
    device: torch.device,
) -> Any:
    """The two passes, for any loss. Returns the state after the last window, detached.

    `advance(index, state)` gives the state after a window. `score(index, state)` gives that window's loss and the same
    state, with gradients. Both see the same random numbers, so dropout is the same in the two passes.
    """
    seed = int(torch.randint(2**62, ()))

    def seeded(function: Callable[[int, Any], Any], index: int, entering: Any) -> Any:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            seed_torch(seed + index, device)
            return function(index, entering)

    # Each tensor of `boundaries` is (windows - 1, rows, ...). They are allocated once, because small allocations that
    # outlive each window's large ones would fragment the heap.
    boundaries, latest = None, state
    with torch.no_grad():
        for index in range(windows - 1):
            latest = seeded(advance, index, latest)
            if boundaries is None:
                boundaries = map_tensors(lambda x: x.new_empty(windows - 1, *x.shape), latest)
            for store, tensor in zip(tensors(boundaries), tensors(latest), strict=True):
                store[index] = tensor

    state_gradients: list[Tensor | None] = []  # of the loss of all later windows
    for index in reversed(range(windows)):
        entering = map_tensors(lambda x, at=index - 1: _leaf(x[at]), boundaries) if index else state
        loss, leaving = seeded(score, index, entering)
        if index == windows - 1:
            final = detach(leaving)
        # The gradient of <state, g> with respect to the state is g, so one scalar carries the later windows' loss too.
        for tensor, gradient in zip(tensors(leaving), state_gradients, strict=False):
            if gradient is not None:
                loss = loss + (tensor * gradient.conj()).sum().real
        backward(loss)
        state_gradients = [tensor.grad for tensor in tensors(entering)] if index else []
    return final


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed the CPU and `device` alone. `torch.manual_seed` seeds every kind of device, which takes far longer."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.requires_grad_(tensor.is_floating_point() or tensor.is_complex())
