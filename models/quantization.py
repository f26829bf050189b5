"""Which of a model's weights are stored in 8 bits, and loading it so."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..kernels.int8 import pack, packed_shape
from ..kernels.int8.packing import BLOCK
from ..kernels.runtime.memory import empty
from .base import LanguageModel, named_weights
from .errors import ModelError
from .formats.state_file import sample_weights
from .layers.int8 import can_narrow, narrow

Fetch = Callable[[str], Tensor]  # gives the float32 weight of this name
_ALIGNMENT = 64  # bytes in a line of the cache


def int8_weights(model: LanguageModel) -> dict[str, list[str]]:
    """The weights to store in 8 bits, each with the names of the layers that share it.

    They are the matrices of linear layers, experts and embeddings. One with a side shorter than a block stays wide: it
    is a gate, a router or a low-rank factor, which is sensitive and saves next to nothing.
    """
    uses: dict[Tensor, list[str]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        uses.setdefault(weight, []).append(name)

    def is_matrix(name: str) -> bool:
        path, _, own = name.rpartition(".")
        layer = model.get_submodule(path)
        is_exempt = own in getattr(layer, "keeps_float32", ()) or getattr(layer, "roles", {}).get(own) == "recurrence"
        return own == "weight" and can_narrow(layer) and not is_exempt

    return {
        names[0]: [name.removesuffix(".weight") for name in names]
        for weight, names in uses.items()
        if all(map(is_matrix, names)) and min(weight.shape[-2:]) >= BLOCK
    }


def int8_bytes(model: LanguageModel) -> int:
    """The memory that loading takes: all the weights as they will be stored, and the largest matrix in float32."""
    chosen, weights = int8_weights(model), dict(named_weights(model))
    stored = sum(_room(x) if name in chosen else 4 * x.numel() for name, x in weights.items())
    return stored + max((4 * weights[name].numel() for name in chosen), default=0)


def build_int8(blank: LanguageModel, fetch: Fetch, build: Callable[[Fetch], LanguageModel]) -> LanguageModel:
    """`build(fetch)` for the model `blank`, which is on the meta device. Each matrix is packed as it is fetched."""
    chosen, parameters, samples = int8_weights(blank), dict(blank.named_parameters()), []
    # One allocation for all, so that it gets huge pages, from which decoding reads faster.
    sizes = [_room(parameters[name]) for name in chosen]
    places = dict(zip(chosen, empty([sum(sizes)], torch.int8).split(sizes), strict=True))

    def fetch_and_pack(name: str) -> Tensor:
        weight = fetch(name)
        if name in parameters:
            samples.append(sample_weights([weight]))
        if name not in chosen:
            return weight
        shape = packed_shape(weight.shape)
        try:
            places[name] = pack(weight, places[name][: math.prod(shape)].view(shape))
        except ValueError as error:
            raise ModelError(f"{name} cannot be loaded as int8: {error}; use float32 or bfloat16") from error
        return nn.Parameter(weight.to("meta"))

    model = build(fetch_and_pack)
    for name, paths in chosen.items():
        for layer in dict.fromkeys(map(model.get_submodule, paths)):
            narrow(layer, places[name])
    model.wide_sample = torch.cat(samples)
    return model


def _room(weight: Tensor) -> int:
    size = math.prod(packed_shape(weight.shape))
    return size + -size % _ALIGNMENT
