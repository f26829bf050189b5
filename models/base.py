"""What every model offers to callers, to `load_model` and to the trainer."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..kernels.cross_entropy import cross_entropy, linear_cross_entropy, linear_kl_divergence
from ..kernels.cross_entropy.reference import kl_divergence
from ..kernels.linear import linear
from .config import build_config
from .errors import ModelError
from .formats.folder import Description, Shapes, write_folder
from .formats.pieces import Piece, divide
from .formats.state_file import read_state, write_state
from .layers.int8 import Int8Linear
from .layers.linear import is_plain
from .layers.reports import Listener, Reports
from .layers.split import Split
from .registry import FAMILIES
from .roles import Role, role_of
from .state import tensors

IGNORE = -100
_watched: ContextVar[list[Tensor] | None] = ContextVar("token losses", default=None)


class Output(NamedTuple):
    """With `targets`, `logits` is None and the loss fields are set; without, the reverse."""

    logits: Tensor | None  # (batch, length, vocabulary)
    state: Any  # continues the sequence; a value that no later call changes
    loss_sum: Tensor | None = None  # nats
    count: Tensor | None = None  # type: ignore[assignment]
    # With `output_hidden_states=True`: the residual stream before each block, and last what the head reads.
    hidden_states: tuple[Tensor, ...] | None = None  # each (batch, length, width), with gradients
    # With gradients on: the sums of what layers gave to `context.add_loss`, `log` and `count`, if they gave anything.
    reports: Reports | None = None

    @property
    def loss(self) -> Tensor | None:
        """Nats per token."""
        return None if self.loss_sum is None or self.count is None else self.loss_sum / self.count.clamp(min=1)


class Teaching(NamedTuple):
    """A teacher's next-token distributions, as the two factors of its logits."""

    hidden: Tensor  # (batch, length, its width)
    head: Tensor  # (vocabulary, its width)


class LanguageModel(nn.Module):
    """A subclass that sets `family` is found by `load_model`.

    Its constructor takes one frozen dataclass, must work on the meta device and ends with `self.init_weights()`.
    """

    family: ClassVar[str]
    config_class: ClassVar[type[Any]]
    presets: ClassVar[Mapping[str, Any]] = {}  # name -> config
    renames: ClassVar[Mapping[str, str]] = {}  # patterns that turn a weight's name into the one it is stored under

    # What it can do
    causal: ClassVar[bool] = True
    predicts_first: ClassVar[bool] = False  # whether an empty row gives the logits of token 0
    fixed_state: bool = False  # whether the state keeps its size, so that it can be carried for ever
    vocab_size: int  # the number of logits
    reserved_ids: Sequence[int] = ()  # never sampled
    max_length: int | None = None  # the most ids that one sequence may hold
    byte_ids: Mapping[str, int | None] | None = None  # the special ids of a model that always reads bytes
    caches_in_training: bool = True  # if False, a call in training mode need not return a state
    split: Split | None = None  # if set, a call in training mode gets this rank's segment of longer rows
    listener: Listener | None = None  # if set, it gets what the layers report in each call
    compute_device: torch.device | None = None  # set if the weights wait elsewhere between calls; see `device_of`
    pretrained: bool = False  # whether its weights were loaded, and not drawn at random
    wide_sample: Tensor | None = None  # set if it was loaded as int8: a few numbers of each original parameter

    prepare_inputs_for_generation = None  # peft looks for it on a causal model

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "family" in vars(cls):
            FAMILIES.add(cls.family, cls)
            if hasattr(cls, "config_class") and not hasattr(cls.config_class, "model_type"):
                cls.config_class.model_type = "longzoo"  # which peft reads

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        # Carried from the folder that it was loaded from to the next
        self.tokenizer_files: dict[str, bytes] = {}
        self.generation_config: dict[str, Any] = {}
        self.special_ids: dict[str, Any] = {}  # its tokenizer's, which a saved config names instead of its own

    # State

    def zero_state(self, batch: int, device: torch.device | str | None = None) -> Any:
        """The state at the start of a stream, on the model's device unless another is named."""
        raise ModelError(f"a {self.family} model has no state")

    def check_state(self, state: Any, batch: int) -> None:
        """Refuse a state that this model did not return for `batch` rows."""

    def save_state(self, state: Any, path: str | os.PathLike[str]) -> None:
        self.check_state(state, max(map(len, tensors(state)), default=0))
        write_state(Path(path).expanduser(), state, self)

    def load_state(self, path: str | os.PathLike[str]) -> Any:
        return read_state(Path(path).expanduser(), self, device_of(self))

    # Weights

    def init_weight(self, name: str, weight: Tensor) -> None:
        """Fill `weight`, the whole tensor called `name`, in place from torch's global generator."""
        raise NotImplementedError

    @torch.no_grad()
    def init_weights(self) -> None:
        for name, weight in named_weights(self):
            if not weight.is_meta:
                self.init_weight(name, weight)

    def require_wide(self, use: str) -> None:
        """Refuse a model that was loaded as int8. `use` is what it cannot be, such as "trained"."""
        if self.wide_sample is not None:
            raise ModelError(
                f"a model that was loaded as int8 is for inference, and cannot be {use}; load it in float32 for that"
            )

    # What the trainer asks

    def blocks(self) -> Sequence[nn.Module]:
        """The units of sharding and activation checkpointing. Each is called as a module and shares no weight."""
        raise NotImplementedError

    def block_strides(self) -> Sequence[int]:
        """For each block, the tokens that one of its positions stands for."""
        return [1] * len(self.blocks())

    def check_split(self) -> None:
        """Refuse context parallelism, unless training calls honour `split`."""
        raise ModelError(f"a {self.family} model cannot split its rows over ranks")

    def flops_per_token(self, length: int) -> float:
        """Forward and backward FLOPs per token, for rows of `length` tokens."""
        raise NotImplementedError

    @property
    def flops_estimated(self) -> bool:
        """Whether some layer does not count its own FLOPs, so that only its weight matrices were counted."""
        return False

    def get_output_embeddings(self) -> nn.Module | None:
        """The linear layer that gives the logits: by default the last one outside the blocks."""
        inner = {module for block in self.blocks() for module in block.modules()}
        layers = [x for x in self.modules() if isinstance(x, nn.Linear | Int8Linear) and x not in inner]
        return layers[-1] if layers else None

    def role(self, name: str) -> Role:
        """What the parameter called `name` is: matrix, embedding, head, recurrence or vector."""
        return role_of(self, name, self.get_output_embeddings())

    def decays(self, name: str) -> bool:
        """Whether the model's paper applies weight decay to the parameter called `name`."""
        return True

    # Files. The classes of formats/ override these.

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

    def stored_name(self, name: str) -> str:
        """A weight's name in checkpoints, which also seeds its first value. It outlives changes to the modules."""
        return rename(name, self.renames)

    def import_name(self, key: str) -> str | None:
        """The stored name of the weight that a file's key holds, or None for a derived tensor to ignore."""
        return key

    def export_name(self, name: str) -> str:
        """A weight's key in a model folder."""
        return self.stored_name(name)

    def pieces(self, name: str) -> Sequence[Piece]:
        """How a model folder holds a weight: by default whole. One with no pieces is kept in checkpoints alone."""
        return [Piece(self.export_name(name), ())]

    def other_pieces(self, name: str) -> Sequence[Piece]:
        """A second way in which other programs' files may hold a weight, for when the usual shapes are not there."""
        return ()

    def exported(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """This model's weights, given by name, as the tensors of its folder."""
        self.require_wide("saved or exported")
        return divide(weights, self.pieces)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Takes stored names too."""
        own, self.pretrained = {self.stored_name(name): name for name in self.state_dict()}, True
        return super().load_state_dict({own.get(key, key): x for key, x in state_dict.items()}, *args, **kwargs)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write config.json, model.safetensors and the tokenizer."""
        self.save_weights(folder, dict(named_weights(self)))

    def save_weights(self, folder: str | os.PathLike[str], weights: Mapping[str, Tensor]) -> None:
        """`save_pretrained` with other weights, such as those gathered from this model's shards."""
        write_folder(folder, self.description(), self.exported(weights))

    def description(self) -> Description:
        config = {key: self.special_ids.get(key, value) for key, value in self.export_config().items()}
        return Description(self.family, config, self.tokenizer_files, self.generation_config)

    def inherit(self, other: "LanguageModel") -> None:
        """Take what is saved beside the config and the weights."""
        for name in ("tokenizer_files", "generation_config", "special_ids"):
            setattr(self, name, dict(getattr(other, name)))


def device_of(model: nn.Module) -> torch.device:
    """Where the model computes, and so where its inputs and states belong. Offloaded weights lie on the host."""
    return getattr(model, "compute_device", None) or next(model.parameters()).device


def named_weights(module: nn.Module, remove_duplicate: bool = True) -> Iterator[tuple[str, Tensor]]:
    """Parameters, then buffers."""
    yield from module.named_parameters(remove_duplicate=remove_duplicate)
    yield from module.named_buffers(remove_duplicate=remove_duplicate)


def rename(name: str, patterns: Mapping[str, str]) -> str:
    for pattern, replacement in patterns.items():
        name = re.sub(pattern, replacement, name)
    return name


def check_inputs(input_ids: Tensor, vocab_size: int, **alike: Tensor | None) -> None:
    """Refuse ids that are not (batch, length) integers in the vocabulary, and side inputs of another shape."""
    if input_ids.dim() != 2 or input_ids.dtype not in (torch.int64, torch.int32):
        raise ModelError(f"input_ids must be (batch, length) integers, not {input_ids.dtype} {tuple(input_ids.shape)}")
    check_shapes(input_ids.shape, **alike)
    # Elsewhere, reading the ids would stall the device or break the graph; the embedding asserts there.
    if input_ids.device.type == "cpu" and input_ids.numel() and not torch.compiler.is_compiling():
        for extreme in map(int, input_ids.aminmax()):
            if not 0 <= extreme < vocab_size:
                raise ModelError(f"token id {extreme} is outside the model's vocabulary of {vocab_size}")


def check_shapes(shape: Sequence[int], **alike: Tensor | None) -> None:
    for name, tensor in alike.items():
        if tensor is not None and tensor.shape != shape:
            raise ModelError(f"{name} has shape {tuple(tensor.shape)}, but the input calls for {tuple(shape)}")


@contextlib.contextmanager
def watching_losses() -> Iterator[list[Tensor]]:
    """Each call with `targets` adds its nats by token to the list, (batch, length) and detached, at no cost."""
    token = _watched.set(seen := list[Tensor]())
    try:
        yield seen
    finally:
        _watched.reset(token)


def _room_for_losses(targets: Tensor) -> Tensor | None:
    if torch.compiler.is_compiling() or (seen := _watched.get()) is None:
        return None
    seen.append(targets.new_empty(targets.shape, dtype=torch.float32))
    return seen[-1].flatten()


def head_output(
    hidden: Tensor, weight: Tensor, state: Any, targets: Tensor | None, bias: Tensor | None = None
) -> Output:
    """The last step of `forward`: logits or, given targets, the fused loss. `hidden` is (batch, length, width)."""
    if targets is None:
        return Output(linear(hidden, weight, bias), state)
    loss_sum = linear_cross_entropy(
        hidden.flatten(0, 1),
        weight,
        targets.flatten(),
        bias=bias,
        token_losses=_room_for_losses(targets),
        reduction="sum",
    )
    return Output(None, state, loss_sum, (targets != IGNORE).sum())


def apply_head(head: nn.Linear, hidden: Tensor, state: Any, targets: Tensor | None) -> Output:
    """`head_output` for a head that is a module, and that someone may have hooked or replaced."""
    if is_plain(head):
        return head_output(hidden, head.weight, state, targets, head.bias)
    return logits_output(head(hidden), state, targets)


def taught_output(head: nn.Linear, hidden: Tensor, state: Any, targets: Tensor, teaching: Teaching) -> Output:
    """`apply_head` with the KL divergence from a teacher as the loss, at the places that have a target."""
    mask, room = targets != IGNORE, _room_for_losses(targets)
    room = None if room is None else room.view_as(targets)
    if is_plain(head) and head.bias is None:
        loss_sum = linear_kl_divergence(hidden, head.weight, *teaching, mask=mask, token_losses=room, reduction="sum")
        return Output(None, state, loss_sum, mask.sum())
    losses = kl_divergence(head(hidden), linear(*teaching).detach()).where(mask, 0)
    if room is not None:
        room.copy_(losses.detach())
    return Output(None, state, losses.sum(), mask.sum())


def logits_output(logits: Tensor, state: Any, targets: Tensor | None) -> Output:
    if targets is None:
        return Output(logits, state)
    losses = cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    if (room := _room_for_losses(targets)) is not None:
        room.copy_(losses.detach())
    return Output(None, state, losses.sum(), (targets != IGNORE).sum())
