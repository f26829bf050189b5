"""What every model offers to callers, to `load_model` and to the training loop."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..kernels.cross_entropy import linear_cross_entropy
from ..kernels.linear import linear
from .config import build_config
from .errors import ModelError
from .folder import Shapes, write_folder

IGNORE = -100


class Output(NamedTuple):
    """With `targets`, `logits` is None and the loss fields are set; without, the reverse."""

    logits: Tensor | None  # (batch, length, vocabulary)
    state: Any  # continues the sequence; a value that no later call changes
    loss_sum: Tensor | None = None  # nats
    count: Tensor | None = None  # type: ignore[assignment]


class LanguageModel(nn.Module):
    """A subclass in a module of `longzoo.models` that sets `family` is found by `load_model`.

    Its constructor takes one frozen dataclass, must work on the meta device and ends with `self.init_weights()`.
    A model owns parameters only, no buffers, so that it can be filled one weight at a time.
    """

    family: ClassVar[str]
    config_class: ClassVar[type[Any]]
    presets: ClassVar[Mapping[str, Any]] = {}  # name -> config
    causal: ClassVar[bool] = True
    predicts_first: ClassVar[bool] = False  # whether an empty row gives the logits of token 0
    vocab_size: int  # the number of logits
    reserved_ids: Sequence[int] = ()  # never sampled
    max_length: int | None = None  # the most ids that one sequence may hold

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.tokenizer_files: dict[str, bytes] = {}  # carried from the folder it was loaded from to the next

    # Weights

    def init_weight(self, name: str, weight: Tensor) -> None:
        """Fill `weight`, the whole parameter called `name`, in place from torch's global generator."""
        raise NotImplementedError

    @torch.no_grad()
    def init_weights(self) -> None:
        for name, weight in self.named_parameters():
            if not weight.is_meta:
                self.init_weight(name, weight)

    # What the training loop asks

    def blocks(self) -> Sequence[nn.Module]:
        """The units of sharding and activation checkpointing. Each is called as a module and shares no weight."""
        raise NotImplementedError

    def flops_per_token(self, length: int) -> float:
        """Forward and backward FLOPs per token, for rows of `length` tokens."""
        raise NotImplementedError

    def decays(self, name: str) -> bool:
        """Whether weight decay applies to the parameter called `name`."""
        return True

    # Files

    @classmethod
    def recognises(cls, raw: Mapping[str, Any], shapes: Shapes) -> bool:
        """Whether another program's folder, with this config.json (empty if none) and these weights, is this model."""
        return False

    @classmethod
    def import_config(cls, raw: Mapping[str, Any], shapes: Shapes) -> Any:
        """The config that a config.json describes, ours or another program's. Unknown keys are errors."""
        return build_config(cls.config_class, raw)

    def export_config(self) -> dict[str, Any]:
        return dataclasses.asdict(self.config)

    def import_name(self, key: str) -> str | None:
        """The parameter that a file's key holds, or None for a derived tensor to ignore."""
        return key

    def export_name(self, name: str) -> str:
        return name

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write config.json, model.safetensors and the tokenizer."""
        self.save_weights(folder, dict(self.named_parameters()))

    def save_weights(self, folder: str | os.PathLike[str], weights: Mapping[str, Tensor]) -> None:
        """`save_pretrained` with other weights, such as those gathered from this model's shards."""
        exported = {self.export_name(name): weight for name, weight in weights.items()}
        write_folder(folder, self.family, self.export_config(), exported, self.tokenizer_files)


def check_inputs(input_ids: Tensor, vocab_size: int, **alike: Tensor | None) -> None:
    """Refuse ids that are not (batch, length) integers in the vocabulary, and side inputs of another shape."""
    if input_ids.dim() != 2 or input_ids.dtype not in (torch.int64, torch.int32):
        raise ModelError(f"input_ids must be (batch, length) integers, not {input_ids.dtype} {tuple(input_ids.shape)}")
    for name, tensor in alike.items():
        if tensor is not None and tensor.shape != input_ids.shape:
            raise ModelError(f"{name} has shape {tuple(tensor.shape)}, but input_ids has {tuple(input_ids.shape)}")
    # Elsewhere, reading the ids would stall the device or break the graph; the embedding asserts there.
    if input_ids.device.type == "cpu" and input_ids.numel() and not torch.compiler.is_compiling():
        for extreme in map(int, input_ids.aminmax()):
            if not 0 <= extreme < vocab_size:
                raise ModelError(f"token id {extreme} is outside the model's vocabulary of {vocab_size}")


def head_output(
    hidden: Tensor, weight: Tensor, state: Any, targets: Tensor | None, bias: Tensor | None = None
) -> Output:
    """The last step of `forward`: logits or, given targets, the fused loss. `hidden` is (batch, length, width)."""
    if targets is None:
        return Output(linear(hidden, weight, bias), state)
    loss_sum = linear_cross_entropy(hidden.flatten(0, 1), weight, targets.flatten(), bias=bias, reduction="sum")
    return Output(None, state, loss_sum, (targets != IGNORE).sum())
