"""flash-attn's cross entropy."""

from typing import Any

import torch
from torch import Tensor, nn

from ..cross_entropy.op import _labels, _options, losses_and_lse
from ..runtime import check_floats, check_rank


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """(rows, classes) and (rows) -> float32 losses and z-losses. The first include the second, which have no gradient.

    `precomputed_lse` only saves work, and is not read.
    """
    if process_group is not None and torch.distributed.get_world_size(process_group) > 1:
        raise ValueError("process_group: a vocabulary split over ranks is not supported; gather the logits first")
    classes = check_rank("logits", logits, "rows", "classes")[1]
    check_floats(logits.device, logits=(logits, logits.shape), precomputed_lse=(precomputed_lse, logits.shape[:1]))
    options = _options(ignore_index, "none", label_smoothing, lse_square_scale, logit_scale, None)
    losses, lse = losses_and_lse(
        logits, _labels(labels, logits, classes, ignore_index), options, inplace_backward, None
    )
    return losses, lse_square_scale * lse.square()


class CrossEntropyLoss(nn.Module):
    """`cross_entropy_loss` with a reduction. "mean" divides by the labels that are not ignored."""

    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        inplace_backward: bool = False,
        process_group: Any = None,
        return_z_loss: bool = False,
    ) -> None:
        super().__init__()
        _options(ignore_index, reduction, label_smoothing, lse_square_scale, logit_scale, None)
        self.ignore_index, self.reduction, self.label_smoothing = ignore_index, reduction, label_smoothing
        self.logit_scale, self.lse_square_scale, self.inplace_backward = logit_scale, lse_square_scale, inplace_backward
        self.process_group, self.return_z_loss = process_group, return_z_loss

    def forward(
        self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        loss, z_loss = cross_entropy_loss(
            input, target, precomputed_lse, self.label_smoothing, self.logit_scale, self.lse_square_scale,
            self.ignore_index, self.inplace_backward, self.process_group,
        )  # fmt: skip
        if self.reduction != "none":
            count = (target != self.ignore_index).sum() if self.reduction == "mean" else 1
            loss, z_loss = loss.sum() / count, z_loss.sum() / count
        return (loss, z_loss) if self.return_z_loss else loss
