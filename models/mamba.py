"""Mamba (Gu and Dao 2023), with a state that any call can take and returns.

With d = d_model, E = expand·d, N = d_state and K = d_conv, the mixer takes each token x, (d), through

    u, z = in_proj(x)                            (E) each
    u = silu(conv1d(u))                          causal, over the last K tokens of each channel
    r, B, C = x_proj(u)                          (dt_rank), (N) and (N)
    Δ = delta_ratio·softplus(dt_proj(r))         (E); the ratio is LongMamba's
    h = exp(Δ·A)⊙h + (Δ⊙u)·Bᵀ                    (E, N), like A = −exp(A_log)
    y = out_proj((h·C + D⊙u)⊙silu(z))            (d)
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ..kernels.runtime import widened
from .causal import BYTES, CausalModel, blank_embeddings
from .config import require_positive
from .errors import ModelError
from .formats.mamba import MambaFormat
from .layers import Block, CausalConv1d, Context, LayerNorm, Linear, Mixer, RMSNorm, Stack
from .layers.fusions import fused_by, fused_mamba, linear_deferring_bias
from .layers.mixer import matrix_flops
from .layers.scans import run_scan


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
        require_positive(self, *sizes, "expand", "d_inner", "dt_min", "dt_max", "delta_ratio")
        require_positive(self, "norm_epsilon", "dt_scale", "dt_init_floor", or_zero=True)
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


class SSMState(NamedTuple):
    """Float32, rows first."""

    conv: Tensor  # the last K − 1 inputs of the convolution, oldest first
    ssm: Tensor

    def memory_fields(self) -> tuple[str, ...]:
        return ("ssm",)


@fused_by(fused_mamba)
class MambaMixer(Mixer):
    fixed_state = context_parallel = True
    state_type = SSMState
    recompute = ("conv1d", "dt_proj")

    def __init__(self, config: MambaConfig) -> None:
        super().__init__()
        self.config = config
        inner = config.d_inner
        self.in_proj = Linear(config.d_model, 2 * inner, bias=config.bias)
        self.conv1d = CausalConv1d(inner, config.d_conv, config.conv_bias)
        self.x_proj = Linear(inner, config.rank + 2 * config.d_state, bias=False)
        self.dt_proj = Linear(config.rank, inner)
        self.A_log = nn.Parameter(torch.empty(inner, config.d_state))
        self.D = nn.Parameter(torch.empty(inner))
        self.out_proj = Linear(inner, config.d_model, bias=config.bias)

    def forward(self, x: Tensor, state: SSMState, context: Context) -> tuple[Tensor, SSMState]:
        c = self.config
        conv, h = (None, None) if context.fresh else state
        u, z = self.in_proj(x).chunk(2, dim=-1)
        u, conv = self.conv1d(u, conv, context)
        r, B, C = self.x_proj(u).split([c.rank, c.d_state, c.d_state], dim=-1)
        delta, bias = linear_deferring_bias(self.dt_proj, r)
        A = -widened(self.A_log).exp()
        y, h = run_scan(u, delta, A, B, C, self.D, z, h, context, bias=bias, ratio=c.delta_ratio)
        return self.out_proj(y), SSMState(conv, h)

    def log_decay(self, x: Tensor, state: SSMState, context: Context) -> Tensor:
        """Of each channel's slowest entry."""
        x = self.conv1d(self.in_proj(x).chunk(2, dim=-1)[0], state.conv, context)[0]
        step = nn.functional.softplus(self.dt_proj(self.x_proj(x)[..., : self.config.rank]).float())
        return -self.config.delta_ratio * step * self.A_log.float().amin(1).exp()

    def zero_state(self, batch: int, device: torch.device) -> SSMState:
        c = self.config
        return SSMState(*(torch.zeros(batch, c.d_inner, n, device=device) for n in (c.d_conv - 1, c.d_state)))

    def flops_per_token(self, length: int) -> float:
        """The scan's decay and its exp, write, update and read are 6·E·N, of which A_log counts for 2 as a matrix."""
        return matrix_flops(self) + 3 * 4 * self.config.d_inner * self.config.d_state

    def shared_bytes(self, length: int, itemsize: int) -> int:
        """Each entry has a decay of its own."""
        return super().shared_bytes(length, itemsize) + int(self.blank_state.ssm.nbytes)


def init_mamba_weight(config: MambaConfig, name: str, weight: Tensor) -> None:
    match name.split(".")[-2:]:
        case ["embeddings", _]:
            weight.normal_(std=0.02)
        case [*_, "A_log"]:
            weight.copy_(torch.arange(1.0, config.d_state + 1, device=weight.device).log())
        case [*_, "D"] | ["norm" | "norm_f", "weight"]:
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


def init_step_bias(bias: Tensor, smallest: float, largest: float, floor: float) -> None:
    """Fill `bias` so that softplus(bias), the step size, is log-uniform."""
    step = torch.empty_like(bias, dtype=torch.float32).uniform_(math.log(smallest), math.log(largest))
    step = step.exp().clamp(min=floor)
    bias.copy_(step + torch.log(-torch.expm1(-step)))


class Mamba(MambaFormat, CausalModel):
    family = "mamba"
    config_class = MambaConfig
    config: MambaConfig
    presets: ClassVar[Mapping[str, MambaConfig]] = {
        "mamba-tiny": MambaConfig(d_model=128, n_layer=4, **BYTES),
        "mamba-130m": MambaConfig(d_model=768, n_layer=24),
        "mamba-370m": MambaConfig(d_model=1024, n_layer=48),
        "mamba-790m": MambaConfig(d_model=1536, n_layer=48),
        "mamba-1.4b": MambaConfig(d_model=2048, n_layer=48),
        "mamba-2.8b": MambaConfig(d_model=2560, n_layer=64),
    }

    def __init__(self, config: MambaConfig) -> None:
        c, norm = config, RMSNorm if config.rms_norm else LayerNorm
        blocks = [Block(norm(c.d_model, c.norm_epsilon), MambaMixer(c)) for _ in range(c.n_layer)]
        embeddings = blank_embeddings(c.padded_vocab_size, c.d_model)
        stack = Stack(blocks, norm(c.d_model, c.norm_epsilon), embeddings, c.residual_in_fp32)
        super().__init__(config, stack, tied=c.tie_embeddings)

    def init_weight(self, name: str, weight: Tensor) -> None:
        init_mamba_weight(self.config, name, weight)

    def decays(self, name: str) -> bool:
        return not name.endswith((".A_log", ".D"))
