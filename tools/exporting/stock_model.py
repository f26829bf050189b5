"""Finding a model that one of transformers' own classes computes, and that equals a given one.

A `Hybrid` is tried in the config of each family that transformers has. Those families are the same stack of the same
modules, so the hybrid is one of them if building that config gives the same modules with the same settings.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from torch import nn

from ...models.base import LanguageModel, named_weights
from ...models.config import build_config
from ...models.errors import ModelError
from ...models.formats.mamba import MambaFormat
from ...models.formats.stock import TransformersFormat
from ...models.gated_delta import GatedDeltaConfig
from ...models.hybrid import Hybrid
from ...models.layers import AttentionConfig
from ...models.loading import families
from ...models.mamba import MambaConfig
from ...models.mamba2 import Mamba2Config
from ...models.plan import ModelPlan

_FAMILIES = ("llama", "qwen3", "mamba", "mamba2", "bamba", "granite_hybrid", "qwen3_5")


def as_stock(model: LanguageModel, context_length: int) -> LanguageModel | None:
    """`model` or an equal one, if a stock class computes it. A config that needs a `context_length` gets this one."""
    if type(model) is Hybrid:
        found = _in_another_family(model, context_length)
        return found and as_stock(found, context_length)
    if (
        not is_built_in(model)
        or not isinstance(model, TransformersFormat)
        or "architectures" not in model.export_config()
    ):
        return None
    if (key := model.unsupported_key()) is None:
        return model
    if key != "delta_ratio" or not isinstance(model, MambaFormat):
        return None
    plan = ModelPlan.fresh(type(model), dataclasses.replace(model.config, delta_ratio=1.0))
    folded = plan.build(model.folded_weights().__getitem__)
    folded.inherit(model)
    return folded


def is_built_in(model: LanguageModel) -> bool:
    """Whether all of its code is ours. A user's subclass, or a user's layer under one of our names, may do anything."""
    parts = [type(model), *(model.builders() if isinstance(model, Hybrid) else ())]
    return all(part.__module__.startswith("longzoo.") for part in parts)


def _in_another_family(model: Hybrid, context_length: int) -> LanguageModel | None:
    outer = _outer_keys(model.config) | {"max_position_embeddings": context_length}
    keys, structure = _mixer_keys(model) | outer, _structure(model, outer)
    for family in (families()[name] for name in _FAMILIES):
        own = {field.name: keys[field.name] for field in dataclasses.fields(family.config_class) if field.name in keys}
        try:
            plan = ModelPlan.fresh(family, build_config(family.config_class, own))
        except ModelError:  # the family has no model of these sizes
            continue
        # Neither transformers nor llama.cpp can generate from one of their hybrids that has no attention.
        lacks_attention = isinstance(plan.model, Hybrid) and plan.model.fixed_state
        if not lacks_attention and _structure(plan.model, outer) == structure:
            equal = plan.build(dict(named_weights(model)).__getitem__)
            equal.inherit(model)
            return equal
    return None


def _outer_keys(c: Any) -> dict[str, Any]:
    """What lies outside the mixers, under each name that some family has for it."""
    values = {
        ("d_model", "hidden_size"): c.d_model,
        ("n_layer", "num_hidden_layers"): c.n_layer,
        ("intermediate_size", "shared_intermediate_size"): c.mlp_width,
        ("norm_epsilon", "rms_norm_eps", "layer_norm_epsilon"): c.norm_epsilon,
        ("tie_embeddings", "tie_word_embeddings"): c.tie_embeddings,
    }
    same = ("vocab_size", "bos_token_id", "eos_token_id", "mlp_bias", "embedding_multiplier", "residual_multiplier")
    keys = {name: value for names, value in values.items() for name in names} | {key: getattr(c, key) for key in same}
    return keys | dict(pad_token_id=None, pad_vocab_size_multiple=1, logits_scaling=1 / c.logit_multiplier)


def _mixer_keys(model: Hybrid) -> dict[str, Any]:
    configs = [getattr(mixer, "config", None) for mixer in model.backbone.mixers()]
    attends = [isinstance(config, AttentionConfig) for config in configs]
    keys: dict[str, Any] = dict(mamba_n_heads=1)  # for a Bamba or a Granite that has only attention
    keys["attn_layer_indices"] = list(itertools.compress(range(len(attends)), attends))
    keys["layer_types"] = ["full_attention" if flag else "linear_attention" for flag in attends]
    for c in sorted(configs, key=lambda config: isinstance(config, AttentionConfig)):  # attention's head_dim comes last
        if isinstance(c, MambaConfig | Mamba2Config):
            keys |= dataclasses.asdict(c)
        if isinstance(c, Mamba2Config):
            keys |= dict(mamba_n_heads=c.num_heads, mamba_n_groups=c.n_groups, mamba_d_state=c.state_size)
            keys |= dict(mamba_d_conv=c.conv_kernel, mamba_expand=c.expand)
            keys |= dict(mamba_conv_bias=c.use_conv_bias, mamba_proj_bias=c.use_bias)
        elif isinstance(c, GatedDeltaConfig):
            keys |= dict(linear_key_head_dim=c.key_dim, linear_num_key_heads=c.key_heads)
            keys |= dict(linear_value_head_dim=c.value_dim, linear_num_value_heads=c.value_heads)
            keys |= dict(linear_conv_kernel_dim=c.d_conv)
        elif isinstance(c, AttentionConfig):
            keys |= dict(num_attention_heads=c.heads, num_key_value_heads=c.kv_heads, head_dim=c.head_dim)
            keys |= dict(rope_theta=c.rope.theta, rope_scaling=c.rope.scaling, partial_rotary_factor=c.rope.fraction)
            keys |= dict(attention_bias=c.bias, attention_multiplier=c.scale or c.head_dim**-0.5)
            keys["position_embedding_type"] = "rope" if c.positions == "rope" else "nope"
    return keys


def _structure(model: Any, outer: dict[str, Any]) -> list[Any]:
    """All that decides what a model computes from its weights."""
    weights = [(name, weight.shape) for name, weight in named_weights(model)]
    modules = [(type(module), dict(_settings(module, outer))) for module in model.backbone.modules()]
    return [model.embedding_multiplier, model.logit_multiplier, weights, modules]


def _settings(module: nn.Module, outer: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Choices of precision are left out. So are a Mamba's copies of the `outer` keys, which other modules show."""
    for name, value in vars(module).items():
        if isinstance(value, int | float | str) and name not in ("training", "residual_in_fp32"):
            yield name, value
    config = getattr(module, "config", None)
    if isinstance(config, AttentionConfig):
        rope = dataclasses.replace(config.rope, precise=False)
        config = dataclasses.replace(config, rope=rope, scale=config.scale or config.head_dim**-0.5)
    if dataclasses.is_dataclass(config):
        yield from ((name, value) for name, value in vars(config).items() if name not in outer)
