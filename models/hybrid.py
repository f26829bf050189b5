"""A model built from the names of mixers and MLPs."""

import inspect
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .base import named_weights
from .causal import CausalModel, blank_embeddings
from .config import build_options, require_positive
from .errors import ModelError
from .layers import Block, Linear, Mixer, RMSNorm, Stack
from .layers.combined import Imitation, NoMixer, SideBySide
from .layers.norms import ZeroCenteredRMSNorm
from .layers.stack import NormAfterBlock
from .registry import MIXERS, MLPS, Registry
from .roles import DECAYING

NONE = "none"  # in place of the name of a mixer or an MLP
Module = TypeVar("Module", bound=nn.Module)
Place = Literal["before", "after"]


class BlockSpec(NamedTuple):
    """What one block is made of."""

    mixers: tuple[str, ...]
    mlp: str | None
    norms: Place
    imitated: tuple[str, ...] = ()

    @property
    def all_mixers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.mixers, *self.imitated)))


@dataclass(frozen=True)
class HybridConfig:
    """`layers`, `mlp` and `norms` are each repeated, or cut short, to give every block an entry."""

    layers: tuple[str, ...] = ("mamba2", "window")  # a mixer's name, several joined by +, or none
    n_layer: int = 4
    d_model: int = 128
    mlp_width: int = 256  # 0 for no MLPs at all
    mixers: Mapping[str, Any] = field(default_factory=dict)  # a mixer's name -> its keyword arguments
    vocab_size: int = 257
    norm_epsilon: float = 1e-5
    tie_embeddings: bool = True
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = 256
    mlp_bias: bool = False
    joined_mlp: bool = False  # one matrix gives the gate and the value
    zero_centered_norms: bool = False  # the stream's norms scale by 1 + weight
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0  # of what each mixer and MLP adds
    logit_multiplier: float = 1.0
    mlp: tuple[str, ...] = ("swiglu",)  # an MLP's name, or none
    mlp_options: Mapping[str, Any] = field(default_factory=dict)  # each goes to the MLPs that take it
    norms: tuple[Place, ...] = ("before",)  # whether the input or the output of a mixer and an MLP is normalised
    gated: tuple[str, ...] = ()  # mixers that, beside others, have a learned gain for each channel, which starts at 0
    imitate: tuple[str, ...] = ()  # like `layers`: mixers that do the blocks' work, while `layers` learn to match them

    listed_keys: ClassVar = ("layers", "mlp", "norms", "gated", "imitate")

    def __post_init__(self) -> None:
        require_positive(
            self, "n_layer", "d_model", "vocab_size", "embedding_multiplier", "residual_multiplier", "logit_multiplier"
        )
        require_positive(self, "mlp_width", "norm_epsilon", or_zero=True)
        for key, entry in (("layers", "mixer"), ("mlp", "MLP"), ("norms", "place")):
            if not getattr(self, key):
                raise ModelError(f"{key} must name at least one {entry}")
        try:  # copies, and in the form that a saved config gives back
            mixers = json.loads(json.dumps({name: {**options} for name, options in self.mixers.items()}))
            mlp_options = json.loads(json.dumps({**self.mlp_options}))
        except TypeError as error:
            raise ModelError(
                f"mixers must map each name to keyword arguments that JSON can hold, as mlp_options must be: {error}"
            ) from None
        object.__setattr__(self, "mixers", mixers)
        object.__setattr__(self, "mlp_options", mlp_options)

    def specs(self) -> list[BlockSpec]:
        mlps = [None if name == NONE or not self.mlp_width else name for name in self.mlp]
        imitated = list(map(mixer_names, self.imitate)) or [()]
        columns = map(itertools.cycle, (map(mixer_names, self.layers), mlps, self.norms, imitated))
        return [BlockSpec(*parts) for parts in itertools.islice(zip(*columns, strict=False), self.n_layer)]


def mixer_names(entry: str) -> tuple[str, ...]:
    """The mixers that an entry of `layers` stands for."""
    if entry in MIXERS.all():
        return (entry,)
    names = () if entry == NONE else tuple(name.strip() for name in entry.split("+"))
    if len({*names}) < len(names):
        raise ModelError(f"{entry} has one mixer twice; to give it a second name, register a subclass of it")
    return names


class Hybrid(CausalModel):
    family = "hybrid"
    config_class: ClassVar[type[Any]] = HybridConfig
    presets: ClassVar[Mapping[str, Any]] = {"hybrid-tiny": HybridConfig()}

    def __init__(self, config: Any) -> None:
        c = self.layout = self.lay_out(config)
        self.specs = c.specs()
        _require_known("layers", MIXERS, [name for entry in c.layers for name in mixer_names(entry)])
        _require_known("imitate", MIXERS, [name for spec in self.specs for name in spec.imitated])
        _require_known("mixers", MIXERS, list(c.mixers))
        _require_known("gated", MIXERS, c.gated)
        _require_known("mlp", MLPS, [name for name in c.mlp if name != NONE])
        _require_mlp_options_used(c)
        self._initial_weights: dict[str, Tensor] = {}  # of the block that is being initialised
        blocks = [build_block(c, spec) for spec in self.specs]
        stack = Stack(blocks, _norm(c), blank_embeddings(c.vocab_size, c.d_model), True)
        super().__init__(config, stack, tied=c.tie_embeddings)
        self.embedding_multiplier, self.logit_multiplier = c.embedding_multiplier, c.logit_multiplier

    @classmethod
    def lay_out(cls, config: Any) -> HybridConfig:
        """A subclass may have a config of its own."""
        return config  # type: ignore[no-any-return]

    def builders(self) -> list[Callable[..., nn.Module]]:
        """The registered classes and functions that its mixers and MLPs come from."""
        mixers = {name: MIXERS.all()[name] for spec in self.specs for name in spec.all_mixers}
        return [*mixers.values(), *{spec.mlp: MLPS.all()[spec.mlp] for spec in self.specs if spec.mlp}.values()]

    def init_weight(self, name: str, weight: Tensor) -> None:
        """A layer initialises itself in its constructor, but this model may have been built on the meta device.

        So the first request for a block's weight builds a new block on the CPU, and its weights are copied in turn.
        """
        match name.split("."):
            case ["backbone", "layers", index, *_]:
                if name not in self._initial_weights:
                    with torch.device("cpu"):
                        block = build_block(self.layout, self.specs[int(index)])
                    prefix = f"backbone.layers.{index}."
                    self._initial_weights |= {prefix + key: x.detach() for key, x in named_weights(block)}
                weight.copy_(self._initial_weights.pop(name))
            case ["backbone", "norm_f", _]:
                weight.fill_(0 if self.layout.zero_centered_norms else 1)
            case _:
                weight.normal_(std=0.02)

    def decays(self, name: str) -> bool:
        return self.role(name) in DECAYING

    def export_config(self) -> dict[str, Any]:
        """The keys that describe unusual blocks are written only where they are used."""
        usual = {key: getattr(HybridConfig(), key) for key in ("mlp", "mlp_options", "norms", "gated", "imitate")}
        values = {key: x for key, x in super().export_config().items() if key not in usual or x != usual[key]}
        return {"model_type": "longzoo_hybrid", **values}


def build_block(c: HybridConfig, spec: BlockSpec) -> Block:
    if not spec.mixers and not spec.mlp:
        raise ModelError("a block has neither a mixer nor an MLP; where layers has none, mlp must name one")
    mixers = {name: build_mixer(c, name) for name in spec.all_mixers}
    mixer = next(iter(mixers.values()), NoMixer())
    if len(mixers) > 1:
        gains = {name: c.d_model for name in spec.mixers if name in c.gated and len(spec.mixers) > 1}
        is_learning = spec.imitated and {*spec.imitated} != {*spec.mixers}
        mixer = Imitation(mixers, gains, spec.mixers, spec.imitated) if is_learning else SideBySide(mixers, gains)
    mlp = None if spec.mlp is None else _build_mlp(c, spec.mlp)
    kind = Block if spec.norms == "before" else NormAfterBlock
    return kind(_norm(c) if mixers else None, mixer, None if mlp is None else _norm(c), mlp, c.residual_multiplier)


def build_mixer(c: HybridConfig, name: str) -> Mixer:
    mixer = _build(MIXERS, name, {"d_model": c.d_model}, c.mixers.get(name, {}))
    if not isinstance(mixer, Mixer):
        raise ModelError(f"the mixer {name!r} must be a subclass of longzoo.models.layers.Mixer")
    return _prepared(mixer, f"the mixer {name!r}")


def _build_mlp(c: HybridConfig, name: str) -> nn.Module:
    options = {key: value for key, value in _mlp_options(c).items() if _takes(MLPS.all()[name], key)}
    mlp = _build(MLPS, name, {"d_model": c.d_model, "width": c.mlp_width}, options)
    if not isinstance(mlp, nn.Module) or not _accepts(mlp.forward, "x", "context"):
        raise ModelError(f"the MLP {name!r} must be a torch module with a method forward(x, context)")
    return _prepared(mlp, f"the MLP {name!r}")


def _build(registry: Registry, name: str, sizes: Mapping[str, int], options: Mapping[str, Any]) -> Any:
    build, title = registry.all()[name], f"the {registry.kind} {name!r}"
    try:
        inspect.signature(build).bind(*sizes.values(), **options)
    except TypeError as error:
        raise ModelError(f"{title} cannot be built from {', '.join(sizes)} and {options}: {error}") from None
    try:
        return build(*sizes.values(), **build_options(build, options))
    except ModelError as error:
        raise ModelError(f"{title}: {error}") from error


def _prepared(layer: Module, title: str) -> Module:
    for module in layer.modules():
        if type(module) is nn.Linear:  # ours is a subclass that differs only in choosing the fastest matmul
            module.__class__ = Linear
        if loose := [key for key, value in vars(module).items() if isinstance(value, Tensor)]:
            raise ModelError(f"{title} keeps the tensor {loose[0]} as an attribute; use register_buffer for it")
    return layer


def _norm(c: HybridConfig) -> nn.Module:
    return (ZeroCenteredRMSNorm if c.zero_centered_norms else RMSNorm)(c.d_model, c.norm_epsilon)


def _require_known(key: str, registry: Registry, names: Sequence[str]) -> None:
    if unknown := {*names} - (known := registry.all()).keys():
        raise ModelError(
            f"{key}: there is no {registry.kind} {min(unknown)!r} among {', '.join(known)}; "
            "import the file that registers it, with --import FILE on a command line"
        )


def _mlp_options(c: HybridConfig) -> dict[str, Any]:
    return {key: True for key, is_set in (("bias", c.mlp_bias), ("joined", c.joined_mlp)) if is_set} | {**c.mlp_options}


def _require_mlp_options_used(c: HybridConfig) -> None:
    builders = {name: MLPS.all()[name] for name in c.mlp if name != NONE}
    for key in _mlp_options(c):
        if not any(_takes(build, key) for build in builders.values()):
            hint = "; add mlp=experts" if _takes(MLPS.all()["experts"], key) else ""
            raise ModelError(f"mlp_options.{key} is not an option of the MLP {' or '.join(c.mlp)}{hint}")


def _takes(build: Callable[..., Any], option: str) -> bool:
    """Whether an MLP has this option. One that collects `**options` may list them in `option_names`."""
    named, is_open = inspect.signature(build).parameters, _accepts(build, "d_model", "width", **{option: None})
    return option in list(named)[2:] or (is_open and option in getattr(build, "option_names", [option]))


def _accepts(function: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind_partial(*args, **kwargs)
    except TypeError:
        return False
    return True
