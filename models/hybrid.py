"""A model built from the names of mixers, and the mixers that come with longzoo."""

import inspect
import itertools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .base import named_weights
from .causal import CausalModel, blank_embeddings
from .config import build_config, build_options, count_heads, require_positive
from .errors import ModelError
from .layers import MLP, Attention, AttentionConfig, Block, Linear, Mixer, RMSNorm, Stack, register_mixer
from .layers.norms import ZeroCenteredRMSNorm
from .layers.rope import Rope
from .limits import MAX_WINDOW
from .mamba import MambaConfig, MambaMixer, init_mamba_weight
from .mamba2 import Mamba2Config, Mamba2Mixer, init_mamba2_weight
from .mamba3 import Mamba3Config, Mamba3Mixer, init_mamba3_weight
from .registry import MIXERS
from .roles import DECAYING


@dataclass(frozen=True)
class HybridConfig:
    layers: tuple[str, ...] = ("mamba2", "window")  # repeated to fill n_layer
    n_layer: int = 4
    d_model: int = 128
    mlp_width: int = 256  # of the SwiGLU after each mixer; 0 for none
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

    def __post_init__(self) -> None:
        require_positive(
            self, "n_layer", "d_model", "vocab_size", "embedding_multiplier", "residual_multiplier", "logit_multiplier"
        )
        require_positive(self, "mlp_width", "norm_epsilon", or_zero=True)
        if not self.layers:
            raise ModelError("layers must name at least one mixer")
        try:  # a copy, and in the form that a saved config gives back
            mixers = json.loads(json.dumps({name: {**options} for name, options in self.mixers.items()}))
        except TypeError as error:
            raise ModelError(f"mixers must map each name to keyword arguments that JSON can hold: {error}") from None
        object.__setattr__(self, "mixers", mixers)


class Hybrid(CausalModel):
    family = "hybrid"
    config_class: ClassVar[type[Any]] = HybridConfig
    presets: ClassVar[Mapping[str, Any]] = {"hybrid-tiny": HybridConfig()}

    def __init__(self, config: Any) -> None:
        c = self.layout = self.lay_out(config)
        known = MIXERS.all()
        if unknown := {*c.layers, *c.mixers} - known.keys():
            raise ModelError(
                f"there is no mixer {min(unknown)!r} among {', '.join(known)}; "
                "import the file that registers it, with --import FILE on a command line"
            )
        self._names = list(itertools.islice(itertools.cycle(c.layers), c.n_layer))
        self._initial_weights: dict[str, Tensor] = {}  # of the block that is being initialised
        blocks = [_block(c, name) for name in self._names]
        stack = Stack(blocks, _norm(c), blank_embeddings(c.vocab_size, c.d_model), True)
        super().__init__(config, stack, tied=c.tie_embeddings)
        self.embedding_multiplier, self.logit_multiplier = c.embedding_multiplier, c.logit_multiplier

    @classmethod
    def lay_out(cls, config: Any) -> HybridConfig:
        """A subclass may have a config of its own."""
        return config  # type: ignore[no-any-return]

    def init_weight(self, name: str, weight: Tensor) -> None:
        """A mixer initialises itself in its constructor, but this model may have been built on the meta device.

        So the first request for a block's weight builds a new block on the CPU, and its weights are copied in turn.
        """
        match name.split("."):
            case ["backbone", "layers", index, *_]:
                if name not in self._initial_weights:
                    with torch.device("cpu"):
                        block = _block(self.layout, self._names[int(index)])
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
        return {"model_type": "longzoo_hybrid", **super().export_config()}


def _block(c: HybridConfig, name: str) -> Block:
    build, options = MIXERS.all()[name], c.mixers.get(name, {})
    try:
        inspect.signature(build).bind(c.d_model, **options)
    except TypeError as error:
        raise ModelError(f"the mixer {name!r} cannot be built from d_model and {options}: {error}") from None
    try:
        mixer = build(c.d_model, **build_options(build, options))
    except ModelError as error:
        raise ModelError(f"the mixer {name!r}: {error}") from error
    if not isinstance(mixer, Mixer):
        raise ModelError(f"the mixer {name!r} must be a subclass of longzoo.models.layers.Mixer")
    for module in mixer.modules():
        if type(module) is nn.Linear:  # ours is a subclass that differs only in choosing the fastest matmul
            module.__class__ = Linear
        if loose := [key for key, value in vars(module).items() if isinstance(value, Tensor)]:
            raise ModelError(
                f"the mixer {name!r} keeps the tensor {loose[0]} as an attribute; use register_buffer for it"
            )
    mlp = MLP(c.d_model, c.mlp_width, c.mlp_bias, joined="gate_up" if c.joined_mlp else None) if c.mlp_width else None
    return Block(_norm(c), mixer, mlp and _norm(c), mlp, c.residual_multiplier)


def _norm(c: HybridConfig) -> nn.Module:
    return (ZeroCenteredRMSNorm if c.zero_centered_norms else RMSNorm)(c.d_model, c.norm_epsilon)


@register_mixer("mamba")
def mamba(d_model: int, d_state: int = 16, d_conv: int = 4, expand: float = 2, delta_ratio: float = 1.0) -> Mixer:
    sizes = dict(d_model=d_model, n_layer=1, d_state=d_state, d_conv=d_conv, expand=expand, delta_ratio=delta_ratio)
    return _initialised(MambaMixer(build_config(MambaConfig, sizes)), init_mamba_weight)


@register_mixer("mamba2")
def mamba2(
    d_model: int, d_state: int = 32, d_conv: int = 4, expand: float = 2, head_dim: int = 32, groups: int = 1,
    **options: Any,
) -> Mixer:  # fmt: skip
    """`options` are fields of `Mamba2Config`, such as delta_ratio."""
    _require_sizes(d_state=d_state, d_conv=d_conv, expand=expand, head_dim=head_dim, groups=groups)
    heads = count_heads(int(expand * d_model), head_dim, "head_dim, or expand")
    sizes = dict(hidden_size=d_model, state_size=d_state, conv_kernel=d_conv, expand=expand, num_heads=heads)
    sizes |= dict(head_dim=head_dim, n_groups=groups)
    return _initialised(Mamba2Mixer(build_config(Mamba2Config, options | sizes)), init_mamba2_weight)


@register_mixer("mamba3")
def mamba3(
    d_model: int, d_state: int = 32, expand: float = 2, head_dim: int = 32, groups: int = 1, **options: Any
) -> Mixer:
    """`options` are fields of `Mamba3Config`, such as rope_fraction."""
    _require_sizes(head_dim=head_dim, groups=groups)
    sizes = dict(d_model=d_model, n_layer=1, d_state=d_state, expand=expand, headdim=head_dim, ngroups=groups)
    return _initialised(Mamba3Mixer(build_config(Mamba3Config, sizes | options)), init_mamba3_weight)


@register_mixer("attention")
def attention(d_model: int, head_dim: int = 32, rope_theta: float = 10_000.0, **options: Any) -> Mixer:
    """`options` are fields of `AttentionConfig`."""
    heads = options.get("heads") or count_heads(d_model, head_dim, "head_dim")
    rope = Rope(rope_theta, precise=True)
    sizes = dict(d_model=d_model, heads=heads, kv_heads=heads, head_dim=head_dim, rope=rope)
    config = build_config(AttentionConfig, sizes | options)
    if not config.causal:
        raise ModelError("a hybrid's attention must be causal")
    return Attention(config)


@register_mixer("window")
def window(d_model: int, size: int = 128, **options: Any) -> Mixer:
    """Attention over the last `size` tokens, the present one included."""
    if not 1 <= size <= MAX_WINDOW:
        raise ModelError(f"size must be positive and at most {MAX_WINDOW:,}, not {size:,}")
    return attention(d_model, **build_options(attention, options | {"window": size}))


def _require_sizes(**sizes: float) -> None:
    """Checks options under the names that the user gave, before a family's config gets them under its own."""
    require_positive(SimpleNamespace(**sizes), *sizes)


@torch.no_grad()
def _initialised(mixer: MambaMixer | Mamba2Mixer | Mamba3Mixer, init: Callable[[Any, str, Tensor], None]) -> Mixer:
    for name, weight in mixer.named_parameters():
        if not weight.is_meta:
            init(mixer.config, name, weight)
    return mixer
