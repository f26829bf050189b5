"""Llama (Touvron et al. 2023): the model of Amber, and the Transformer that the other models are compared with.

Pre-norm layers of rotary attention with grouped key and value heads, and SwiGLU. Folders are transformers' own.
"""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from .attention import attend, merge_heads, split_heads
from .base import IGNORE, LanguageModel, Output, check_inputs, head_output
from .cache import KVCache, Timeline, extend_cache, extend_timeline
from .config import build_config
from .errors import ModelError
from .folder import Shapes
from .layers import Linear, RMSNorm
from .rotary import RopeScaling, Rotation, rotation
from .swiglu import SwiGLU


@dataclass(frozen=True)
class LlamaConfig:
    """The names and defaults are those of transformers."""

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None  # by default as many as query heads
    head_dim: int | None = None  # by default hidden_size / num_attention_heads
    max_position_embeddings: int = 2048  # the context it was trained for; not a limit
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    initializer_range: float = 0.02
    pad_token_id: int | None = None  # its embedding starts at zero, and looking it up gives it no gradient
    bos_token_id: int | None = 1
    eos_token_id: int | tuple[int, ...] | None = 2

    def __post_init__(self) -> None:
        sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
        for name in (*sizes, "num_key_value_heads", "head_dim", "max_position_embeddings", "rms_norm_eps"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ModelError(f"{name} must be positive, not {value}")
        heads = self.num_attention_heads
        if self.hidden_size % heads:
            raise ModelError(f"num_attention_heads ({heads}) must divide hidden_size ({self.hidden_size})")
        if heads % self.kv_heads:
            raise ModelError(f"num_key_value_heads ({self.kv_heads}) must divide num_attention_heads ({heads})")
        if self.head_width % 2:
            raise ModelError(f"rotary positions need heads of even width, not {self.head_width}")
        if not (self.rope_theta > 1 and self.initializer_range >= 0):
            raise ModelError("rope_theta must be above 1, and initializer_range must not be negative")
        if self.pad_token_id is not None and not -self.vocab_size <= self.pad_token_id < self.vocab_size:
            raise ModelError(f"pad_token_id {self.pad_token_id} is outside the vocabulary of {self.vocab_size}")
        if self.rope_scaling is not None and self.rope_scaling.original_max_position_embeddings is None:
            full = dataclasses.replace(self.rope_scaling, original_max_position_embeddings=self.max_position_embeddings)
            object.__setattr__(self, "rope_scaling", full)

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


def _byte_level(width: int, layers: int) -> LlamaConfig:
    return LlamaConfig(257, width, width * 8 // 3 // 32 * 32, layers, width // 32, bos_token_id=None, eos_token_id=256)


def _smollm2(width: int, inner_width: int, layers: int) -> LlamaConfig:
    shape = LlamaConfig(49152, width, inner_width, layers, width // 64, width // 192, tie_word_embeddings=True)
    return dataclasses.replace(
        shape, max_position_embeddings=8192, rope_theta=100_000.0, rms_norm_eps=1e-5, bos_token_id=0, eos_token_id=0
    )


PRESETS = {
    "llama-tiny": _byte_level(64, 2),
    "llama-1m": _byte_level(128, 5),
    "llama-10m": _byte_level(320, 8),
    "llama-135m": _smollm2(576, 1536, 30),
    "llama-360m": _smollm2(960, 2560, 32),
    "llama-1b": LlamaConfig(32000, 2048, 5632, 22, 32, 4, rms_norm_eps=1e-5),
    "amber-7b": LlamaConfig(pad_token_id=0),
}


class LlamaState(NamedTuple):
    caches: tuple[KVCache, ...]  # one per layer
    timeline: Timeline


class Llama(LanguageModel):
    family = "llama"
    config_class = LlamaConfig
    presets: ClassVar[Mapping[str, LlamaConfig]] = PRESETS
    config: LlamaConfig

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        self.vocab_size = config.vocab_size
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.embed_tokens.weight
        # If False, calls in training mode return no state, which would undo much of what checkpointing saves.
        self.caches_in_training = True
        self.init_weights()

    def forward(
        self,
        input_ids: Tensor,
        state: LlamaState | None = None,
        *,
        targets: Tensor | None = None,
        reset: Tensor | None = None,
        mask: Tensor | None = None,
        last_only: bool = False,
    ) -> Output:
        """With `reset`, each packed document attends to itself alone and counts its positions from 0."""
        config = self.config
        check_inputs(input_ids, self.vocab_size, targets=targets, reset=reset, mask=mask)
        if state is not None:
            self._check_state(state, len(input_ids))
        timeline = extend_timeline(None if state is None else state.timeline, input_ids, reset=reset, mask=mask)
        positions = timeline.latest(input_ids.shape[1])
        turn = rotation(positions, config.head_width, config.rope_theta, scaling=config.rope_scaling)

        hidden = self.embed_tokens(input_ids)
        caches = []
        for index, layer in enumerate(self.layers):
            hidden, cache = layer(hidden, turn, timeline, None if state is None else state.caches[index])
            if self.caches_in_training or not self.training:
                caches.append(cache)
        if targets is not None and mask is not None:
            targets = targets.masked_fill(~mask.bool(), IGNORE)
        hidden = self.norm(hidden[:, -1:] if last_only and targets is None else hidden)
        return head_output(
            hidden, self.lm_head.weight, LlamaState(tuple(caches), timeline) if caches else None, targets
        )

    def _check_state(self, state: LlamaState, batch: int) -> None:
        if not isinstance(state, LlamaState) or len(state.caches) != len(self.layers):
            raise ModelError("the state is not one that this model returned")
        if len(state.timeline.positions) != batch:
            raise ModelError(f"the state has {len(state.timeline.positions)} rows, but input_ids has {batch}")

    def init_weight(self, name: str, weight: Tensor) -> None:
        if weight.dim() == 1:
            weight.fill_(0.0 if name.endswith("bias") else 1.0)
            return
        weight.normal_(0.0, self.config.initializer_range)
        if name == "embed_tokens.weight" and self.config.pad_token_id is not None:
            weight[self.config.pad_token_id] = 0.0

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.layers)

    def flops_per_token(self, length: int) -> float:
        c = self.config
        projections = 2 * (c.num_attention_heads + c.kv_heads) * c.head_width + 3 * c.intermediate_size
        attention = c.num_attention_heads * c.head_width * length  # two products over half the keys, on average
        return 6.0 * (c.num_hidden_layers * (c.hidden_size * projections + attention) + c.hidden_size * c.vocab_size)

    @classmethod
    def recognises(cls, raw: Mapping[str, Any], shapes: Shapes) -> bool:
        return raw.get("model_type") == "llama"

    @classmethod
    def import_config(cls, raw: Mapping[str, Any], shapes: Shapes) -> LlamaConfig:
        if raw.get("hidden_act", "silu") not in ("silu", "swish"):
            raise ModelError(f"hidden_act {raw['hidden_act']!r} is not supported; a Llama uses silu")
        if raw.get("attention_dropout"):
            warnings.warn("attention_dropout is ignored: this Llama trains without dropout", stacklevel=2)
        return build_config(LlamaConfig, {**raw, **_import_rope(raw)}, _IGNORED_KEYS)

    def export_config(self) -> dict[str, Any]:
        config = self.config
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "hidden_act": "silu",
            **dataclasses.asdict(config),
            "num_key_value_heads": config.kv_heads,
            "head_dim": config.head_width,
            "rope_scaling": config.rope_scaling and config.rope_scaling.to_json(),  # transformers 4 and 5 read this
        }

    def import_name(self, key: str) -> str | None:
        return None if key.endswith("rotary_emb.inv_freq") else key.removeprefix("model.")

    def export_name(self, name: str) -> str:
        return name if name.startswith("lm_head.") else f"model.{name}"


class Layer(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = SwiGLU(config.hidden_size, config.intermediate_size, config.mlp_bias)

    def forward(
        self, hidden: Tensor, turn: Rotation, timeline: Timeline, cache: KVCache | None
    ) -> tuple[Tensor, KVCache]:
        attended, extended = self.self_attn(self.input_layernorm(hidden), turn, timeline, cache)
        normed, hidden = self.post_attention_layernorm(attended, hidden)
        return hidden + self.mlp(normed), extended


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.head_dim = config.head_width
        width, bias = config.hidden_size, config.attention_bias
        self.q_proj = Linear(width, config.num_attention_heads * self.head_dim, bias=bias)
        self.k_proj = Linear(width, config.kv_heads * self.head_dim, bias=bias)
        self.v_proj = Linear(width, config.kv_heads * self.head_dim, bias=bias)
        self.o_proj = Linear(config.num_attention_heads * self.head_dim, width, bias=bias)

    def forward(self, x: Tensor, turn: Rotation, timeline: Timeline, cache: KVCache | None) -> tuple[Tensor, KVCache]:
        q, k, v = (split_heads(project(x), self.head_dim) for project in (self.q_proj, self.k_proj, self.v_proj))
        cache = extend_cache(cache, turn.apply(k), v)
        return self.o_proj(merge_heads(attend(turn.apply(q), cache.keys, cache.values, timeline))), cache


# Keys of published Llamas that are read above, or that transformers does not read either.
_IGNORED_KEYS = frozenset(
    {"hidden_act", "attention_dropout", "rope_parameters", "pretraining_tp", "max_sequence_length", "is_llama_config"}
    | {"rope_interleaved", "sliding_window", "unsloth_fixed", "unsloth_version"}
)


def _import_rope(raw: Mapping[str, Any]) -> dict[str, Any]:
    """`rope_theta` and `rope_scaling`, from themselves or from the `rope_parameters` of transformers 5."""
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(given, Mapping):
        raise ModelError(f"the RoPE settings must be a JSON object, not {given!r}")
    scaling = {key: value for key, value in given.items() if value is not None and key != "finetuned"}
    theta = scaling.pop("rope_theta", raw.get("rope_theta", LlamaConfig.rope_theta))
    if scaling.pop("partial_rotary_factor", 1) != 1:
        raise ModelError("partial_rotary_factor is not supported; a Llama turns every channel")
    if scaling.setdefault("rope_type", scaling.pop("type", "default")) == "default":
        return {"rope_theta": theta, "rope_scaling": None}
    RopeScaling(str(scaling["rope_type"]), 1.0)  # an unknown type is refused by name, before its keys are
    gains = scaling.pop("mscale", 0), scaling.pop("mscale_all_dim", 0)
    result = build_config(RopeScaling, scaling)
    if all(gains) and result.attention_factor is None:
        above, below = (1 + 0.1 * gain * math.log(result.factor) for gain in gains)
        result = dataclasses.replace(result, attention_factor=above / below)
    return {"rope_theta": theta, "rope_scaling": result}
