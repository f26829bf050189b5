"""Mamba (Gu and Dao 2023), with a state that any call can take and returns.

Reads state-spaces' checkpoints and transformers', and saves the latter. `delta_ratio` is LongMamba's scaling of the
step size. Symbols: d = d_model, E = expand·d, N = d_state, K = d_conv, R = dt_rank.
"""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from ..kernels.conv import causal_conv1d
from ..kernels.linear import linear
from ..kernels.scan import selective_scan
from .config import build_config
from .errors import ModelError
from .folder import Shapes
from .layers import Linear
from .ssm import Backbone, LayerState, Mixer, StateSpaceModel, init_step_bias


@dataclass(frozen=True)
class MambaConfig:
    """state-spaces' config.json, with the keys of its `ssm_cfg` at the top level."""

    d_model: int = 2560
    n_layer: int = 64
    vocab_size: int = 50277
    pad_vocab_size_multiple: int = 8  # the padding rows take part in the softmax
    rms_norm: bool = True  # else LayerNorm
    norm_epsilon: float = 1e-5
    residual_in_fp32: bool = True
    tie_embeddings: bool = True
    d_state: int = 16
    d_conv: int = 4
    expand: int | float = 2
    dt_rank: int | Literal["auto"] = "auto"
    dt_min: float = 0.001
    dt_max: float = 0.1
    dt_init: Literal["random", "constant"] = "random"
    dt_scale: float = 1.0
    dt_init_floor: float = 1e-4
    conv_bias: bool = True
    bias: bool = False
    delta_ratio: float = 1.0  # multiplies every step size: 0.5 doubles the memory span and halves each write
    bos_token_id: int | None = 0
    eos_token_id: int | tuple[int, ...] | None = 0
    pad_token_id: int | None = 0
    fused_add_norm: bool = True  # these two choose kernels in the original, and nothing here
    use_fast_path: bool = True

    def __post_init__(self) -> None:
        sizes = ("d_model", "n_layer", "vocab_size", "pad_vocab_size_multiple", "d_state", "d_conv")
        for name in (*sizes, "expand", "d_inner", "dt_min", "dt_max", "delta_ratio"):
            if not 0 < getattr(self, name) < math.inf:
                raise ModelError(f"{name} must be positive and finite, not {getattr(self, name)}")
        for name in ("norm_epsilon", "dt_scale", "dt_init_floor"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ModelError(f"{name} must be finite and not negative, not {getattr(self, name)}")
        if self.rank < 1:
            raise ModelError(f'dt_rank must be positive or "auto", not {self.dt_rank}')
        if self.dt_min > self.dt_max:
            raise ModelError(f"dt_min ({self.dt_min}) must not exceed dt_max ({self.dt_max})")

    @property
    def d_inner(self) -> int:
        return int(self.expand * self.d_model)

    @property
    def rank(self) -> int:
        return math.ceil(self.d_model / 16) if self.dt_rank == "auto" else self.dt_rank

    @property
    def padded_vocab_size(self) -> int:
        return self.vocab_size + -self.vocab_size % self.pad_vocab_size_multiple


class MambaMixer(Mixer):
    """Its state is the last K − 1 inputs of the convolution, (batch, E, K − 1), and the scan's, (batch, E, N)."""

    def __init__(self, config: MambaConfig) -> None:
        super().__init__()
        self.config = config
        inner = config.d_inner
        self.in_proj = Linear(config.d_model, 2 * inner, bias=config.bias)
        self.conv1d = nn.Conv1d(inner, inner, config.d_conv, groups=inner, bias=config.conv_bias)
        self.x_proj = Linear(inner, config.rank + 2 * config.d_state, bias=False)
        self.dt_proj = Linear(config.rank, inner)
        self.A_log = nn.Parameter(torch.empty(inner, config.d_state))
        self.D = nn.Parameter(torch.empty(inner))
        self.out_proj = Linear(inner, config.d_model, bias=config.bias)

    def forward(
        self, hidden: Tensor, state: LayerState | None, reset: Tensor | None, mask: Tensor | None
    ) -> tuple[Tensor, LayerState]:
        config = self.config
        conv, ssm = (None, None) if state is None else state
        x, z = self.in_proj(hidden).chunk(2, dim=-1)  # (batch, length, E) each
        taps = self.conv1d.weight.squeeze(1)
        x, conv = causal_conv1d(
            x, taps, self.conv1d.bias, activation="silu", initial_state=conv, reset=reset, mask=mask
        )
        low_rank, B, C = self.x_proj(x).split([config.rank, config.d_state, config.d_state], dim=-1)
        y, ssm = selective_scan(
            x,
            linear(low_rank, self.dt_proj.weight),
            -self.A_log.to(conv.dtype).exp(),
            B,
            C,
            self.D,
            z,
            delta_bias=self.dt_proj.bias,  # added in float32
            delta_softplus=True,
            delta_ratio=config.delta_ratio,
            initial_state=ssm,
            reset=reset,
            mask=mask,
        )
        return self.out_proj(y), LayerState(conv, ssm)

    def state_shapes(self, batch: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        config = self.config
        return (batch, config.d_inner, config.d_conv - 1), (batch, config.d_inner, config.d_state)


class Mamba(StateSpaceModel):
    family = "mamba"
    config_class = MambaConfig
    config: MambaConfig
    presets: ClassVar[Mapping[str, MambaConfig]] = {
        "mamba-130m": MambaConfig(d_model=768, n_layer=24),
        "mamba-370m": MambaConfig(d_model=1024, n_layer=48),
        "mamba-790m": MambaConfig(d_model=1536, n_layer=48),
        "mamba-1.4b": MambaConfig(d_model=2048, n_layer=48),
        "mamba-2.8b": MambaConfig(d_model=2560, n_layer=64),
    }

    def __init__(self, config: MambaConfig) -> None:
        super().__init__(config)
        self.reserved_ids = range(config.vocab_size, config.padded_vocab_size)
        backbone = Backbone(
            config.padded_vocab_size,
            config.d_model,
            [MambaMixer(config) for _ in range(config.n_layer)],
            eps=config.norm_epsilon,
            rms=config.rms_norm,
            residual_in_fp32=config.residual_in_fp32,
        )
        self.assemble(backbone, tied=config.tie_embeddings)

    def init_weight(self, name: str, weight: Tensor) -> None:
        config = self.config
        match name.split(".")[-2:]:
            case ["embeddings", _]:
                weight.normal_(std=0.02)
            case [_, "A_log"]:
                weight.copy_(torch.arange(1.0, config.d_state + 1, device=weight.device).log())
            case [_, "D"] | ["norm" | "norm_f", "weight"]:
                weight.fill_(1)
            case ["dt_proj", "bias"]:
                init_step_bias(weight, config.dt_min, config.dt_max, config.dt_init_floor)
            case ["dt_proj", _]:
                bound = config.dt_scale / math.sqrt(config.rank)
                weight.uniform_(bound if config.dt_init == "constant" else -bound, bound)
            case ["conv1d", _]:
                weight.uniform_(-(config.d_conv**-0.5), config.d_conv**-0.5)
            case [_, "bias"]:
                weight.zero_()
            case [module, _]:
                bound = (weight.shape[1] * (config.n_layer if module == "out_proj" else 1)) ** -0.5
                weight.uniform_(-bound, bound)

    def decays(self, name: str) -> bool:
        return not name.endswith((".A_log", ".D"))

    def flops_per_token(self, length: int) -> float:
        c = self.config
        matrices = c.d_inner * (3 * c.d_model + 2 * c.rank + 2 * c.d_state + c.d_conv)
        scan = 6 * c.d_inner * c.d_state  # the decay and its exp, the write, the update and the read
        return 3.0 * (c.n_layer * (2 * matrices + scan) + 2 * c.d_model * self.vocab_size)

    @classmethod
    def recognises(cls, raw: Mapping[str, Any], shapes: Shapes) -> bool:
        if "model_type" in raw:
            return bool(raw["model_type"] == "mamba")
        mixer = raw.get("ssm_cfg")
        return (
            "d_model" in raw and "n_layer" in raw and not (isinstance(mixer, dict) and mixer.get("layer") == "Mamba2")
        )

    @classmethod
    def import_config(cls, raw: Mapping[str, Any], shapes: Shapes) -> MambaConfig:
        values = _from_transformers(raw) if "model_type" in raw else _from_state_spaces(raw)
        if values.get("delta_ratio") is None:
            values.pop("delta_ratio", None)
        return build_config(MambaConfig, values)

    def export_config(self) -> dict[str, Any]:
        config = self.config
        values = {_TRANSFORMERS_NAMES.get(name, name): value for name, value in dataclasses.asdict(config).items()}
        return {
            # transformers has no LayerNorm variant, and must refuse one rather than run it with RMSNorm.
            "model_type": "mamba" if config.rms_norm else "mamba_layer_norm",
            "architectures": ["MambaForCausalLM"],
            **values,
            "vocab_size": config.padded_vocab_size,
            "unpadded_vocab_size": config.vocab_size,
            "time_step_rank": config.rank,
        }

    def folded_weights(self) -> dict[str, Tensor]:
        """Parameters that compute the same with `delta_ratio` 1, for programs that do not know that key.

        exp(ρΔ·A)·h + ρΔ·B·x is the step with ρ·A and ρ·B.
        """
        config = self.config
        weights = {name: weight.detach().clone() for name, weight in self.named_parameters()}
        for name, weight in weights.items():
            if name.endswith(".A_log"):
                weight += math.log(config.delta_ratio)
            elif name.endswith(".x_proj.weight"):
                weight[config.rank : config.rank + config.d_state] *= config.delta_ratio
        return weights

    def to_state_spaces(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The config.json and the state dict of state-spaces' format, with `delta_ratio` folded into the weights."""
        values, defaults = dataclasses.asdict(self.config), dataclasses.asdict(MambaConfig())
        if values["norm_epsilon"] != defaults["norm_epsilon"]:
            raise ModelError(f"state-spaces' format fixes norm_epsilon at 1e-05, not {values['norm_epsilon']}")
        config = {key: values[key] for key in _STATE_SPACES_KEYS}
        config["ssm_cfg"] = {key: values[key] for key in _MIXER_KEYS if values[key] != defaults[key]}
        weights = self.folded_weights()
        weights["backbone.embedding.weight"] = weights.pop("backbone.embeddings.weight")
        weights.setdefault("lm_head.weight", weights["backbone.embedding.weight"])
        return config, weights


_STATE_SPACES_KEYS = (
    *("d_model", "n_layer", "vocab_size", "pad_vocab_size_multiple"),
    *("rms_norm", "residual_in_fp32", "fused_add_norm", "tie_embeddings"),
)
_MIXER_KEYS = (
    *("d_state", "d_conv", "expand", "conv_bias", "bias", "use_fast_path"),
    *("dt_rank", "dt_min", "dt_max", "dt_init", "dt_scale", "dt_init_floor"),
)
_TRANSFORMERS_NAMES = {
    "d_model": "hidden_size",
    "n_layer": "num_hidden_layers",
    "norm_epsilon": "layer_norm_epsilon",
    "tie_embeddings": "tie_word_embeddings",
    "d_state": "state_size",
    "d_conv": "conv_kernel",
    "dt_rank": "time_step_rank",
    "dt_min": "time_step_min",
    "dt_max": "time_step_max",
    "dt_init": "time_step_init_scheme",
    "dt_scale": "time_step_scale",
    "dt_init_floor": "time_step_floor",
    "conv_bias": "use_conv_bias",
    "bias": "use_bias",
}
# Derived sizes, choices of kernel or initialisation, and state-spaces' keys that published conversions still carry.
_TRANSFORMERS_IGNORED = frozenset(
    {"intermediate_size", "layer_types", "use_mambapy", "use_associative_scan", "initializer_range"}
    | {"rescale_prenorm_residual", "d_inner", "ssm_cfg", "d_intermediate", "attn_layer_idx", "attn_cfg"}
    | _TRANSFORMERS_NAMES.keys()
)


def _from_state_spaces(raw: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(raw)
    for key in ("d_intermediate", "attn_layer_idx", "attn_cfg"):
        if values.pop(key, None):
            raise ModelError(f"{key} is {raw[key]!r}, but Mamba with MLP or attention layers is not supported")
    mixer = values.pop("ssm_cfg", None) or {}
    if not isinstance(mixer, dict) or mixer.get("layer", "Mamba1") != "Mamba1":
        raise ModelError(f"ssm_cfg must hold the settings of a Mamba1 layer, not {mixer!r}")
    return values | {key: value for key, value in mixer.items() if key != "layer"}


def _from_transformers(raw: Mapping[str, Any]) -> dict[str, Any]:
    ours = {theirs: name for name, theirs in _TRANSFORMERS_NAMES.items()}
    values: dict[str, Any] = {"d_model": 768, "n_layer": 32, "vocab_size": 50280}  # their defaults
    values |= {ours.get(key, key): value for key, value in raw.items() if key not in _TRANSFORMERS_IGNORED}
    if (activation := values.pop("hidden_act", "silu")) not in ("silu", "swish"):
        raise ModelError(f'hidden_act must be "silu", not {activation!r}')
    if "unpadded_vocab_size" in values:
        values["vocab_size"] = values.pop("unpadded_vocab_size")
    else:
        values["pad_vocab_size_multiple"] = 1  # their vocab_size counts the padding
    return values
