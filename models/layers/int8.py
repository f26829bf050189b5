"""What a linear layer, a layer of experts and an embedding become when their weight is stored in 8 bits."""

from typing import Any

from torch import Tensor, nn

from ...kernels.int8 import int8_embedding, int8_expert_linear, int8_linear, unpack
from .linear import ExpertLinear, Linear


class Int8Layer(nn.Module):
    """A layer that `narrow` has converted. It has all its earlier attributes, and the buffer `packed`."""

    packed: Tensor  # as `kernels.int8.pack` gives it
    matrix_shape: tuple[int, int]  # (outputs, inputs)

    @property
    def weight(self) -> Tensor:
        """A new float32 copy, for code that reads the weight instead of calling the layer."""
        return unpack(self.packed, *self.matrix_shape).contiguous()

    def extra_repr(self) -> str:
        return "{} × {}".format(*self.matrix_shape)


class Int8Linear(Int8Layer):
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        _check_width(input, self.matrix_shape)
        return int8_linear(input, self.packed, self.matrix_shape[0], self.bias)


class Int8ExpertLinear(Int8Layer):
    def forward(self, x: Tensor, chosen: Tensor, summed: bool = False) -> Tensor:
        _check_width(x, self.matrix_shape)
        return int8_expert_linear(x, self.packed, self.matrix_shape[0], chosen, summed=summed)


class Int8Embedding(Int8Layer):
    def forward(self, input: Tensor) -> Tensor:
        return int8_embedding(input, self.packed, *self.matrix_shape)


# By exact type, since a subclass may compute something else.
_NARROW: dict[type[nn.Module], type[Int8Layer]] = {
    nn.Linear: Int8Linear,
    Linear: Int8Linear,
    ExpertLinear: Int8ExpertLinear,
    nn.Embedding: Int8Embedding,
}


def can_narrow(layer: nn.Module) -> bool:
    """Whether an `Int8Layer` computes what `layer` does."""
    return type(layer) in _NARROW and "forward" not in vars(layer) and getattr(layer, "max_norm", None) is None


def narrow(layer: Any, packed: Tensor) -> None:
    """Have `layer` use `packed` for its weight. It stays the same object, so its hooks and references to it hold."""
    layer.matrix_shape = tuple(layer.weight.shape[-2:])
    del layer.weight
    layer.__class__ = _NARROW[type(layer)]
    layer.register_buffer("packed", packed)


def _check_width(x: Tensor, matrix_shape: tuple[int, int]) -> None:
    """The kernel would take any width that is padded to as many blocks."""
    if x.shape[-1:] != matrix_shape[1:]:
        raise ValueError(f"an input of shape {tuple(x.shape)} does not fit a weight of shape {matrix_shape}")
