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
from ..kernels.step import Layer, mamba_step
from . import mamba_formats as formats
from .config import build_config
from .errors import ModelError
from .folder import Shapes
from .layers import Linear, RMSNorm
from .ssm import Backbone, Block, LayerState, Mixer, State, StateSpaceModel, init_step_bias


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


class MambaBackbone(Backbone):
    """Decodes a token on a CPU in one native call, unless that would pass over something that was asked for."""

    def forward(
        self, input_ids: Tensor, state: State | None, reset: Tensor | None, mask: Tensor | None
    ) -> tuple[Tensor, State]:
        decoding = input_ids.shape[1] == 1 and reset is None and mask is None and not torch.is_grad_enabled()
        if state is not None and decoding and input_ids.is_cpu and not torch.compiler.is_compiling():
            result = self._decode(input_ids, state)
            if result is not None:
                return result
        return super().forward(input_ids, state, reset, mask)

    def _decode(self, input_ids: Tensor, state: State) -> tuple[Tensor, State] | None:
        layers = []
        for block, layer_state in zip(self.layers, state, strict=True):
            # The dictionaries behind the attributes, which would cost more than a small model's arithmetic.
            parts: Any = block._modules
            if not _as_built(block, Block) or not _as_built(mixer := parts["mixer"], MambaMixer):
                return None
            parts = parts | mixer._modules
            if not all(_as_built(parts[name], kind) for name, kind in _PARTS.items()):
                return None
            norm, in_proj, conv, x_proj, dt_proj, out_proj = (parts[name]._parameters for name in _PARTS)
            layers.append(
                Layer(
                    *(norm["weight"], in_proj["weight"], in_proj["bias"], conv["weight"], conv["bias"]),
                    *(x_proj["weight"], dt_proj["weight"], dt_proj["bias"], mixer.A_log, mixer.D),
                    *(out_proj["weight"], out_proj["bias"], *layer_state),
                )
            )
        result = mamba_step(self.embeddings(input_ids)[:, 0], layers, self.norm_f.eps, mixer.config.delta_ratio)
        if result is None:
            return None
        stream, conv_states, ssm_states = result
        return self.norm_f(stream[:, None]), tuple(map(LayerState, conv_states, ssm_states))


_PARTS = {
    "norm": RMSNorm,
    "in_proj": Linear,
    "conv1d": nn.Conv1d,
    "x_proj": Linear,
    "dt_proj": Linear,
    "out_proj": Linear,
}


def _as_built(module: Any, kind: type[nn.Module]) -> bool:
    """Whether nothing has wrapped, patched or hooked `module`, as sharding, adapters and probes do."""
    everywhere = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    hooked = everywhere or module._forward_hooks or module._forward_pre_hooks
    return type(module) is kind and not hooked and "forward" not in vars(module)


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
        backbone = MambaBackbone(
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
        values = formats.from_transformers(raw) if "model_type" in raw else formats.from_state_spaces(raw)
        if values.get("delta_ratio") is None:
            values.pop("delta_ratio", None)
        return build_config(MambaConfig, values)

    def export_config(self) -> dict[str, Any]:
        config = self.config
        values = {
            formats.TRANSFORMERS_NAMES.get(name, name): value for name, value in dataclasses.asdict(config).items()
        }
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
        config = {key: values[key] for key in formats.STATE_SPACES_KEYS}
        config["ssm_cfg"] = {key: values[key] for key in formats.MIXER_KEYS if values[key] != defaults[key]}
        weights = self.folded_weights()
        weights["backbone.embedding.weight"] = weights.pop("backbone.embeddings.weight")
        weights.setdefault("lm_head.weight", weights["backbone.embedding.weight"])
        return config, weights
