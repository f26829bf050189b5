"""Mamba-2 (Dao and Gu 2024): one decay per head, which turns the scan into matmuls.

Reads state-spaces' checkpoints and transformers', and saves the latter.
Symbols: H heads of P channels, E = H·P, G groups of B and C, N = state_size, K = conv_kernel.
"""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..kernels.conv import causal_conv1d
from ..kernels.norm import rms_norm
from ..kernels.ssd import ssd
from .config import build_config
from .errors import ModelError
from .folder import Shapes
from .layers import Linear
from .ssm import Backbone, LayerState, Mixer, StateSpaceModel, init_step_bias


@dataclass(frozen=True)
class Mamba2Config:
    """transformers' config.json, with its defaults."""

    hidden_size: int = 4096
    num_hidden_layers: int = 64
    vocab_size: int = 32768
    pad_vocab_size_multiple: int = 1  # the padding rows take part in the softmax
    num_heads: int = 128
    head_dim: int = 64
    expand: int | float = 2  # H·P must be expand·hidden_size
    state_size: int = 128
    n_groups: int = 8
    conv_kernel: int = 4
    layer_norm_epsilon: float = 1e-5
    use_bias: bool = False
    use_conv_bias: bool = True
    residual_in_fp32: bool = True
    tie_word_embeddings: bool = False
    time_step_limit: tuple[float, float] = (0.0, math.inf)
    delta_ratio: float = 1.0  # multiplies every step size: 0.5 doubles the memory span and halves each write
    initializer_range: float = 0.1
    rescale_prenorm_residual: bool = False
    time_step_min: float = 0.001
    time_step_max: float = 0.1
    time_step_floor: float = 1e-4
    bos_token_id: int | None = 0
    eos_token_id: int | tuple[int, ...] | None = 2
    pad_token_id: int | None = 1
    chunk_size: int = 256  # other programs' SSD block, which changes no result; our kernels choose their own

    def __post_init__(self) -> None:
        sizes = ("hidden_size", "num_hidden_layers", "vocab_size", "pad_vocab_size_multiple", "num_heads", "head_dim")
        others = ("expand", "state_size", "n_groups", "conv_kernel", "chunk_size", "time_step_min", "time_step_max")
        for name in (*sizes, *others, "delta_ratio"):
            if not 0 < getattr(self, name) < math.inf:
                raise ModelError(f"{name} must be positive and finite, not {getattr(self, name)}")
        for name in ("layer_norm_epsilon", "initializer_range", "time_step_floor"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ModelError(f"{name} must be finite and not negative, not {getattr(self, name)}")
        if self.inner_size != int(self.expand * self.hidden_size):
            raise ModelError(
                f"num_heads × head_dim ({self.num_heads} × {self.head_dim}) must equal "
                f"expand × hidden_size ({self.expand} × {self.hidden_size})"
            )
        if self.num_heads % self.n_groups:
            raise ModelError(f"n_groups ({self.n_groups}) must divide num_heads ({self.num_heads})")
        if self.time_step_min > self.time_step_max:
            raise ModelError(f"time_step_min ({self.time_step_min}) exceeds time_step_max ({self.time_step_max})")
        if not 0 <= self.time_step_limit[0] <= self.time_step_limit[1]:
            raise ModelError(f"time_step_limit must be [low, high] with 0 <= low <= high, not {self.time_step_limit}")

    @property
    def inner_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def conv_size(self) -> int:
        """The channels of x, B and C, which pass through the convolution together."""
        return self.inner_size + 2 * self.n_groups * self.state_size

    @property
    def padded_vocab_size(self) -> int:
        return self.vocab_size + -self.vocab_size % self.pad_vocab_size_multiple


class GatedRMSNorm(nn.Module):
    """The norm of x·silu(gate), over each of `groups` runs of channels."""

    def __init__(self, width: int, eps: float, groups: int) -> None:
        super().__init__()
        self.eps, self.groups = eps, groups
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return rms_norm(x, self.weight, eps=self.eps, gate=gate, groups=self.groups)


class Mamba2Mixer(Mixer):
    """Its state is the last K − 1 inputs of the convolution, (batch, E + 2GN, K − 1), and SSD's, (batch, H, P, N).

    The norm works on each of the G groups, unless `norm_groups` gives another number.
    """

    def __init__(self, config: Mamba2Config, norm_groups: int | None = None) -> None:
        super().__init__()
        self.config = config
        inner, conv, heads = config.inner_size, config.conv_size, config.num_heads
        self.in_proj = Linear(config.hidden_size, inner + conv + heads, bias=config.use_bias)
        self.conv1d = nn.Conv1d(conv, conv, config.conv_kernel, groups=conv, bias=config.use_conv_bias)
        self.dt_bias = nn.Parameter(torch.empty(heads))
        self.A_log = nn.Parameter(torch.empty(heads))
        self.D = nn.Parameter(torch.empty(heads))
        self.norm = GatedRMSNorm(inner, config.layer_norm_epsilon, norm_groups or config.n_groups)
        self.out_proj = Linear(inner, config.hidden_size, bias=config.use_bias)

    def forward(
        self, hidden: Tensor, state: LayerState | None, reset: Tensor | None, mask: Tensor | None
    ) -> tuple[Tensor, LayerState]:
        config = self.config
        conv, ssm = (None, None) if state is None else state
        z, xBC, delta = self.in_proj(hidden).split([config.inner_size, config.conv_size, config.num_heads], dim=-1)
        taps = self.conv1d.weight.squeeze(1)
        xBC, conv = causal_conv1d(
            xBC, taps, self.conv1d.bias, activation="silu", initial_state=conv, reset=reset, mask=mask
        )
        groups, n = config.n_groups, config.state_size
        x, B, C = xBC.split([config.inner_size, groups * n, groups * n], dim=-1)
        y, ssm = ssd(
            x.unflatten(-1, (config.num_heads, config.head_dim)),
            delta,
            -self.A_log.to(conv.dtype).exp(),
            B.unflatten(-1, (groups, n)),
            C.unflatten(-1, (groups, n)),
            self.D,
            delta_bias=self.dt_bias,
            delta_softplus=True,
            delta_limit=config.time_step_limit,
            delta_ratio=config.delta_ratio,
            initial_state=ssm,
            reset=reset,
            mask=mask,
        )
        return self.out_proj(self.norm(y.flatten(2), z)), LayerState(conv, ssm)

    def state_shapes(self, batch: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        c = self.config
        return (batch, c.conv_size, c.conv_kernel - 1), (batch, c.num_heads, c.head_dim, c.state_size)


def init_mamba2_weight(config: Mamba2Config, name: str, weight: Tensor) -> None:
    """Fill an embedding, a head, a norm or a parameter of a mixer."""
    match name.split(".")[-2:]:
        case ["embeddings", _]:
            weight.normal_(std=config.initializer_range)
        case [_, "A_log"]:
            weight.copy_(torch.arange(1.0, config.num_heads + 1, device=weight.device).log())
        case [_, "dt_bias"]:
            init_step_bias(weight, config.time_step_min, config.time_step_max, config.time_step_floor)
        case [_, "D"] | ["norm" | "norm_f", "weight"]:
            weight.fill_(1)
        case ["conv1d", _]:
            weight.uniform_(-(config.conv_kernel**-0.5), config.conv_kernel**-0.5)
        case [_, "bias"]:
            weight.zero_()
        case [module, _]:
            rescaled = module == "out_proj" and config.rescale_prenorm_residual
            bound = (weight.shape[1] * (config.num_hidden_layers if rescaled else 1)) ** -0.5
            weight.uniform_(-bound, bound)


def mixer_flops(config: Mamba2Config) -> int:
    """One mixer's forward FLOPs per token. SSD counts as writing and reading the state, the least that it needs."""
    projections = config.hidden_size * (2 * config.inner_size + config.conv_size + config.num_heads)
    return 2 * (projections + config.conv_size * config.conv_kernel + 2 * config.inner_size * config.state_size)


def _published(width: int, layers: int) -> Mamba2Config:
    return _from_state_spaces({"d_model": width, "n_layer": layers, "pad_vocab_size_multiple": 16})


# state-spaces' keys, with our names for them and their defaults.
_MODEL_KEYS: Mapping[str, tuple[str, Any]] = {
    "d_model": ("hidden_size", 2560),
    "n_layer": ("num_hidden_layers", 64),
    "vocab_size": ("vocab_size", 50277),
    "pad_vocab_size_multiple": ("pad_vocab_size_multiple", 8),
    "residual_in_fp32": ("residual_in_fp32", True),
    "tie_embeddings": ("tie_word_embeddings", True),
}
_MIXER_KEYS: Mapping[str, tuple[str, Any]] = {
    "d_state": ("state_size", 128),
    "d_conv": ("conv_kernel", 4),
    "expand": ("expand", 2),
    "headdim": ("head_dim", 64),
    "ngroups": ("n_groups", 1),
    "dt_min": ("time_step_min", 0.001),
    "dt_max": ("time_step_max", 0.1),
    "dt_init_floor": ("time_step_floor", 1e-4),
    "dt_limit": ("time_step_limit", (0.0, math.inf)),
    "bias": ("use_bias", False),
    "conv_bias": ("use_conv_bias", True),
    "chunk_size": ("chunk_size", 256),
}
# Variants that transformers' format cannot hold, and the only values that we take.
_FIXED: Mapping[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "rms_norm": (True,),
    "rmsnorm": (True,),
    "norm_before_gate": (False,),
    "D_has_hdim": (False,),
    "d_ssm": (None,),
    "d_intermediate": (0,),
    "attn_layer_idx": ([], None),
}
# Derived sizes, choices of kernel or initialisation, and keys that converters and RAMba's code leave behind.
_IGNORED = frozenset(
    {"intermediate_size", "layer_types", "time_step_rank", "time_step_scale", "time_step_init_scheme", "dt_rank"}
    | {"fused_add_norm", "use_mem_eff_path", "attn_cfg", "ssm_cfg", "layer", "conv_init", "A_init_range"}
    | {"lmk_token_id", "block_q", "rotary_emb_dim", "rotary_emb_interleaved", "reg_lamda", "reg_C"}
    | {"max_seq_len", "max_position_embeddings"}
    | _FIXED.keys()
)
# RAMba's models call themselves "mamba2" too.
_HYBRID_KEYS = frozenset({"num_lower_layers", "nsa_layers", "sw_layers", "segment_size", "mamba_chunk_size"})


def _refuse_variants(raw: Mapping[str, Any]) -> None:
    for key, allowed in _FIXED.items():
        if raw.get(key, allowed[0]) not in allowed:
            raise ModelError(f"{key} is {raw[key]!r}, but Mamba-2 is supported only with {allowed[0]!r}")


def _from_state_spaces(raw: Mapping[str, Any]) -> Mamba2Config:
    given, keys = {**raw, **raw.get("ssm_cfg", {})}, {**_MODEL_KEYS, **_MIXER_KEYS}
    _refuse_variants(given)
    values = {"initializer_range": 0.02, "rescale_prenorm_residual": True, "eos_token_id": 0, "pad_token_id": 0}
    values |= {name: given.pop(key, default) for key, (name, default) in keys.items()} | given
    expand, width, head_dim = values["expand"], values["hidden_size"], values["head_dim"]
    if all(isinstance(size, int | float) and 0 < size < math.inf for size in (expand, width, head_dim)):
        values["num_heads"] = max(1, int(expand * width // head_dim))  # otherwise the config names the bad size
    return build_config(Mamba2Config, values, _IGNORED)


def _from_transformers(raw: Mapping[str, Any]) -> Mamba2Config:
    values = dict(raw)
    values.pop("norm_before_gate", None)  # early conversions say true, and transformers has never applied it
    _refuse_variants(values)
    if "rescaled_at_init" in values:
        values["rescale_prenorm_residual"] = values.pop("rescaled_at_init")
    if "unpadded_vocab_size" in values:
        values["vocab_size"] = values.pop("unpadded_vocab_size")
    else:
        values["pad_vocab_size_multiple"] = 1  # their vocab_size counts the padding
    return build_config(Mamba2Config, values, _IGNORED)


class Mamba2(StateSpaceModel):
    family = "mamba2"
    config_class = Mamba2Config
    config: Mamba2Config
    presets: ClassVar[Mapping[str, Mamba2Config]] = {
        "mamba2-130m": _published(768, 24),
        "mamba2-370m": _published(1024, 48),
        "mamba2-780m": _published(1536, 48),
        "mamba2-1.3b": _published(2048, 48),
        "mamba2-2.7b": _published(2560, 64),
    }

    def __init__(self, config: Mamba2Config) -> None:
        super().__init__(config)
        self.reserved_ids = range(config.vocab_size, config.padded_vocab_size)
        backbone = Backbone(
            config.padded_vocab_size,
            config.hidden_size,
            [Mamba2Mixer(config) for _ in range(config.num_hidden_layers)],
            eps=config.layer_norm_epsilon,
            rms=True,
            residual_in_fp32=config.residual_in_fp32,
        )
        self.assemble(backbone, tied=config.tie_word_embeddings)

    def init_weight(self, name: str, weight: Tensor) -> None:
        init_mamba2_weight(self.config, name, weight)

    def decays(self, name: str) -> bool:
        return not name.endswith((".A_log", ".D", ".dt_bias"))

    def flops_per_token(self, length: int) -> float:
        config = self.config
        return 3.0 * (config.num_hidden_layers * mixer_flops(config) + 2 * config.hidden_size * self.vocab_size)

    @classmethod
    def recognises(cls, raw: Mapping[str, Any], shapes: Shapes) -> bool:
        if "model_type" in raw:
            return raw["model_type"] == "mamba2" and _HYBRID_KEYS.isdisjoint(raw)
        return isinstance(raw.get("ssm_cfg"), dict) and raw["ssm_cfg"].get("layer") == "Mamba2"

    @classmethod
    def import_config(cls, raw: Mapping[str, Any], shapes: Shapes) -> Mamba2Config:
        return _from_state_spaces(raw) if "model_type" not in raw and "d_model" in raw else _from_transformers(raw)

    def export_config(self) -> dict[str, Any]:
        config = self.config
        values = dataclasses.asdict(config)
        if config.time_step_limit == (0, math.inf):
            del values["time_step_limit"]  # strict JSON has no infinity
        # Under its own name this key makes transformers rescale the weights that it has just loaded.
        values["rescaled_at_init"] = values.pop("rescale_prenorm_residual")
        return {
            "model_type": "mamba2",
            "architectures": ["Mamba2ForCausalLM"],
            **values,
            "vocab_size": config.padded_vocab_size,
            "unpadded_vocab_size": config.vocab_size,
        }

    def folded_weights(self) -> dict[str, Tensor]:
        """Parameters for programs that do not know `delta_ratio`. Unlike Mamba's, these cannot absorb one."""
        if self.config.delta_ratio != 1:
            raise ModelError(
                f"Mamba-2's delta_ratio of {self.config.delta_ratio} cannot be folded into its weights, "
                "because B leaves a nonlinearity; only longzoo's own format keeps it"
            )
        return {name: weight.detach().clone() for name, weight in self.named_parameters()}

    def to_state_spaces(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The config.json and the state dict of state-spaces' format."""
        values = dataclasses.asdict(self.config)
        if (epsilon := self.config.layer_norm_epsilon) != 1e-5:
            raise ModelError(f"state-spaces' format fixes layer_norm_epsilon at 1e-05, not {epsilon}")
        config = {key: values[name] for key, (name, _) in _MODEL_KEYS.items()}
        mixer = {key: values[name] for key, (name, default) in _MIXER_KEYS.items() if values[name] != default}
        config |= {"rms_norm": True, "fused_add_norm": True, "ssm_cfg": {"layer": "Mamba2", **mixer}}
        weights = self.folded_weights()
        weights["backbone.embedding.weight"] = weights.pop("backbone.embeddings.weight")
        weights.setdefault("lm_head.weight", weights["backbone.embedding.weight"])
        return config, weights
