"""For optimisers that need more of a parameter than the rows that FSDP2 leaves on this rank."""

from typing import Any

import torch.distributed as dist
from torch import Tensor


class Shard:
    """The rows of a parameter that this rank holds: all of them, unless it is a DTensor."""

    def __init__(self, parameter: Any) -> None:
        self._group, self.rows = None, slice(None)
        if hasattr(parameter, "device_mesh"):
            *copies, last = parameter.placements
            if not (last.is_shard(0) and all(copy.is_replicate() for copy in copies)):
                raise ValueError(f"this optimiser takes parameters sharded by rows only, not {parameter.placements}")
            mesh, axis, self._length = parameter.device_mesh, len(copies), parameter.shape[0]
            most, place = -(-self._length // mesh.size(axis)), mesh.get_local_rank(axis)
            self._group, self.rows = mesh.get_group(axis), slice(most * place, most * (place + 1))

    def sum(self, values: Tensor) -> Tensor:
        if self._group is not None:
            dist.all_reduce(values, group=self._group)
        return values

    def join(self, values: Tensor) -> Tensor:
        """Values for all rows, from each rank's values for its own."""
        if self._group is None:
            return values
        whole = values.new_zeros(self._length, *values.shape[1:])
        whole[self.rows] = values
        return self.sum(whole)


def local(tensor: Any) -> Tensor:
    own: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return own
