"""Exact gradients over a row too long for memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from ..models.base import Output
from ..models.errors import ModelError
from ..models.ssm import LayerState

__all__ = ["backward_windows"]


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

    `model` is a Mamba or a Mamba-2. It runs forward a window at a time, keeping only the states between windows, then
    again in reverse order, handing each state's gradient back. `backward` is called once per window. Returns the
    final state, the summed loss and its count, all detached.
    """
    if window < 1:
        raise ModelError(f"window must be at least 1 token, not {window}")
    for name, tensor in (("targets", targets), ("reset", reset)):
        if tensor is not None and tensor.shape != input_ids.shape:
            raise ModelError(f"{name} has shape {tuple(tensor.shape)}, but input_ids has {tuple(input_ids.shape)}")
    spans = [slice(start, start + window) for start in range(0, max(1, input_ids.shape[-1]), window)]

    def run(span: slice, entering: Any, **options: Any) -> Output:
        output: Output = model(input_ids[:, span], entering, reset=None if reset is None else reset[:, span], **options)
        return output

    # One block for all boundaries: small allocations that outlive each window's large ones would fragment the heap.
    boundaries, latest = None, state
    with torch.no_grad():
        for index, span in enumerate(spans[:-1]):
            latest = run(span, latest, last_only=True).state
            if boundaries is None:
                if not all(isinstance(layer, LayerState) for layer in latest):
                    raise ModelError("backward_windows needs a state of fixed size, as Mamba's and Mamba-2's is")
                boundaries = tree_map(lambda leaf: leaf.new_empty(len(spans) - 1, *leaf.shape), latest)
            for store, leaf in zip(tree_leaves(boundaries), tree_leaves(latest), strict=True):
                store[index] = leaf

    loss_sum, count = torch.zeros((), dtype=torch.float64, device=input_ids.device), input_ids.new_zeros(())
    final = None
    handed_back: list[Tensor | None] = []
    for index in reversed(range(len(spans))):
        entering = tree_map(lambda store, at=index - 1: store[at].requires_grad_(), boundaries) if index else state
        output = run(spans[index], entering, targets=targets[:, spans[index]])
        assert output.loss_sum is not None and output.count is not None
        objective = output.loss_sum * scale
        if final is None:
            final = tree_map(Tensor.detach, output.state)
        # The gradient of <state, g> is g, so one scalar carries the later windows' loss too.
        for leaf, gradient in zip(tree_leaves(output.state), handed_back, strict=False):
            if gradient is not None:
                objective = objective + (leaf * gradient).sum()
        backward(objective)
        handed_back = [leaf.grad for leaf in tree_leaves(entering)] if index else []
        loss_sum += output.loss_sum.detach()
        count += output.count
    return Output(None, final, loss_sum, count)
