"""Notices when code chooses between scores that are so close that rounding could have decided."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CLOSE = 1e-5  # of the largest score. Two float32 passes that add in different orders differ by less


class NearTies(TorchFunctionMode):
    """Watches `topk` and `argmax` along the last axis, which is how routers choose."""

    found = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = getattr(function, "__name__", ""), function(*args, **kwargs or {})
        scores = args[0] if args else None
        if name in ("topk", "argmax") and type(scores) is Tensor and scores.dtype == torch.float32 and scores.numel():
            taken = result[0].shape[-1] if name == "topk" and scores.dim() else 1
            if scores.dim() and taken < scores.shape[-1]:
                best = scores.detach().topk(taken + 1).values
                self.found |= bool((best[..., -2] - best[..., -1] <= CLOSE * best[..., 0].abs()).any())
        return result
