"""Attention and the three Mambas, as mixers that a hybrid can name."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import Tensor

from .config import build_config, build_options, count_heads, require_positive
from .errors import ModelError
from .layers import Attention, AttentionConfig, Linear, Mixer, register_mixer
from .layers.multipliers import with_multipliers
from .layers.norms import GateAfterNorm, GateAlone
from .layers.rope import Rope
from .limits import MAX_WINDOW
from .mamba import MambaConfig, MambaMixer, init_mamba_weight
from .mamba2 import Mamba2Config, Mamba2Mixer, init_mamba2_weight
from .mamba3 import Mamba3Config, Mamba3Mixer, init_mamba3_weight


@register_mixer("mamba")
def mamba(d_model: int, d_state: int = 16, d_conv: int = 4, expand: float = 2, delta_ratio: float = 1.0) -> Mixer:
    sizes = dict(d_model=d_model, n_layer=1, d_state=d_state, d_conv=d_conv, expand=expand, delta_ratio=delta_ratio)
    return _initialised(MambaMixer(build_config(MambaConfig, sizes)), init_mamba_weight)


@register_mixer("mamba2")
def mamba2(
    d_model: int, d_state: int = 32, d_conv: int = 4, expand: float = 2, head_dim: int = 32, groups: int = 1,
    heads: int | None = None, gate: Literal["before_norm", "after_norm", "alone"] = "before_norm",
    out_bias: bool | None = None, multipliers: dict[str, Any] | None = None, **options: Any,
) -> Mixer:  # fmt: skip
    """`heads` takes the place of `expand`, and `out_bias` that of `use_bias` for out_proj. `options` are fields of
    `Mamba2Config`, such as delta_ratio.
    """
    _require_sizes(d_state=d_state, d_conv=d_conv, expand=expand, head_dim=head_dim, groups=groups, heads=heads)
    if heads is None:
        heads = count_heads(int(expand * d_model), head_dim, "head_dim, or expand")
    else:
        expand = heads * head_dim / d_model
    sizes = dict(hidden_size=d_model, state_size=d_state, conv_kernel=d_conv, expand=expand, num_heads=heads)
    c = build_config(Mamba2Config, options | sizes | dict(head_dim=head_dim, n_groups=groups))
    mixer: Any = Mamba2Mixer(c)
    if gate != "before_norm":
        mixer.norm = GateAlone() if gate == "alone" else GateAfterNorm(c.inner_size, c.layer_norm_epsilon, groups)
    if out_bias not in (None, c.use_bias):
        mixer.out_proj = Linear(c.inner_size, d_model, bias=bool(out_bias))
    return with_multipliers(_initialised(mixer, init_mamba2_weight), multipliers)


@register_mixer("mamba3")
def mamba3(
    d_model: int, d_state: int = 32, expand: float = 2, head_dim: int = 32, groups: int = 1, **options: Any
) -> Mixer:
    """`options` are fields of `Mamba3Config`, such as rope_fraction."""
    _require_sizes(head_dim=head_dim, groups=groups)
    sizes = dict(d_model=d_model, n_layer=1, d_state=d_state, expand=expand, headdim=head_dim, ngroups=groups)
    return _initialised(Mamba3Mixer(build_config(Mamba3Config, sizes | options)), init_mamba3_weight)


@register_mixer("attention")
def attention(
    d_model: int, head_dim: int = 32, rope_theta: float = 10_000.0, multipliers: dict[str, Any] | None = None,
    **options: Any,
) -> Mixer:  # fmt: skip
    """`options` are fields of `AttentionConfig`."""
    heads = options.get("heads") or count_heads(d_model, head_dim, "head_dim")
    rope = Rope(rope_theta, precise=True)
    sizes = dict(d_model=d_model, heads=heads, kv_heads=heads, head_dim=head_dim, rope=rope)
    config = build_config(AttentionConfig, sizes | options)
    if not config.causal:
        raise ModelError("a hybrid's attention must be causal")
    return with_multipliers(Attention(config), multipliers)


@register_mixer("window")
def window(d_model: int, size: int = 128, **options: Any) -> Mixer:
    """Attention over the last `size` tokens, the present one included, and over a document's first `sinks`."""
    if not 1 <= size <= MAX_WINDOW:
        raise ModelError(f"size must be positive and at most {MAX_WINDOW:,}, not {size:,}")
    return attention(d_model, **build_options(attention, options | {"window": size}))


def _require_sizes(**sizes: float | None) -> None:
    """Checks options under the names that the user gave, before a family's config gets them under its own."""
    require_positive(SimpleNamespace(**sizes), *sizes)


@torch.no_grad()
def _initialised(mixer: MambaMixer | Mamba2Mixer | Mamba3Mixer, init: Callable[[Any, str, Tensor], None]) -> Mixer:
    for name, weight in mixer.named_parameters():
        if not weight.is_meta:
            init(mixer.config, name, weight)
    return mixer
