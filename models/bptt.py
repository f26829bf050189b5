"""Exact gradients over a row too long for memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .base import LanguageModel, Output, check_shapes
from .errors import ModelError
from .state import detach, map_tensors, tensors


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

    `model`, which may be wrapped, needs a state of fixed size. It runs forward a window at a time, keeping only the
    states between windows, then again in reverse order, handing each state's gradient back. `backward` is called once
    per window. Returns the final state, the summed loss and its count, all detached.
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
    seed = int(torch.randint(2**62, ()))

    def run(index: int, entering: Any, **options: Any) -> Any:
        span = spans[index]
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            seed_torch(seed + index, device)  # so that dropout is the same both times
            return model(input_ids[:, span], entering, reset=None if reset is None else reset[:, span], **options)

    # One block for all boundaries: small allocations that outlive each window's large ones would fragment the heap.
    boundaries, latest = None, state
    with torch.no_grad():
        for index in range(len(spans) - 1):
            latest = run(index, latest, last_only=True).state
            boundaries = boundaries or map_tensors(lambda x: x.new_empty(len(spans) - 1, *x.shape), latest)
            for store, tensor in zip(tensors(boundaries), tensors(latest), strict=True):
                store[index] = tensor

    loss_sum, count = torch.zeros((), dtype=torch.float64, device=device), input_ids.new_zeros(())
    handed_back: list[Tensor | None] = []
    for index in reversed(range(len(spans))):
        entering = map_tensors(lambda x, at=index - 1: _leaf(x[at]), boundaries) if index else state
        output = run(index, entering, targets=targets[:, spans[index]])
        objective = output.loss_sum * scale
        if index == len(spans) - 1:
            final = detach(output.state)
        # The gradient of <state, g> is g, so one scalar carries the later windows' loss too.
        for tensor, gradient in zip(tensors(output.state), handed_back, strict=False):
            if gradient is not None:
                objective = objective + (tensor * gradient.conj()).sum().real
        backward(objective)
        handed_back = [tensor.grad for tensor in tensors(entering)] if index else []
        loss_sum += output.loss_sum.detach()
        count += output.count
    return Output(None, final, loss_sum, count)


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed the CPU and `device` alone, which `torch.manual_seed` takes far longer over."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.requires_grad_(tensor.is_floating_point() or tensor.is_complex())
