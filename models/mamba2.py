"""Mamba-2 (Dao and Gu 2024): one decay per head, which turns the scan into matmuls.

There are H heads of P channels and G groups of adjacent heads, and N = state_size. Each token x goes through

    z, uBC, dt = in_proj(x)                      (H·P), (H·P + 2·G·N) and (H)
    u, B, C = silu(conv1d(uBC))                  causal, over conv_kernel tokens: (H, P), (G, N) and (G, N)
    Δ = delta_ratio·softplus(dt + dt_bias)       (H); the softplus is clamped to time_step_limit
    h = exp(Δ·A)·h + Δ·u·Bᵀ                      (P, N) for each head, whose A = −exp(A_log) is one number
    o = h·C + D·u                                (P) for each head
    y = out_proj(norm(o⊙silu(z)))
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..kernels.runtime import bounded_rates, widened
from ..kernels.ssd.op import step_sizes
from .causal import BYTES, CausalModel, blank_embeddings
from .config import build_config, require_multiple, require_positive
from .errors import ModelError
from .formats.mamba2 import STATE_SPACES_DEFAULTS, Mamba2Format
from .layers import Attention, Block, CausalConv1d, Context, Linear, Mixer, RMSNorm, Stack
from .layers.mixer import matrix_flops
from .layers.norms import GatedRMSNorm
from .layers.scans import run_ssd
from .mamba import SSMState, init_step_bias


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
        require_positive(self, *sizes, *others, "delta_ratio")
        require_positive(self, "layer_norm_epsilon", "initializer_range", "time_step_floor", or_zero=True)
        require_multiple(self, "num_heads", "n_groups")
        if self.inner_size != int(self.expand * self.hidden_size + 1e-9):  # 0.29 × 100 is a little below 29
            raise ModelError(
                f"num_heads × head_dim ({self.num_heads} × {self.head_dim}) must equal "
                f"expand × hidden_size ({self.expand} × {self.hidden_size})"
            )
        if self.time_step_min > self.time_step_max:
            raise ModelError(f"time_step_min ({self.time_step_min}) exceeds time_step_max ({self.time_step_max})")
        if not 0 <= self.time_step_limit[0] <= self.time_step_limit[1]:
            raise ModelError(f"time_step_limit must be [low, high] with 0 <= low <= high, not {self.time_step_limit}")

    @staticmethod
    def sized(key: str, size: int, c: Any) -> dict[str, Any]:
        """The heads must go on filling the width."""
        if key == "n_layer":
            return {"num_hidden_layers": size}
        head_dim = math.gcd(inner := int(c.expand * size), c.head_dim) or 1
        return {"hidden_size": size, "head_dim": head_dim, "num_heads": inner // head_dim}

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


class Mamba2Mixer(Mixer):
    """The norm works on each of the G groups, unless `norm_groups` gives another number."""

    fixed_state = context_parallel = True
    recompute = ("conv1d", "norm")

    def __init__(self, config: Mamba2Config, norm_groups: int | None = None) -> None:
        super().__init__()
        self.config = config
        inner, conv, heads = config.inner_size, config.conv_size, config.num_heads
        self.in_proj = Linear(config.hidden_size, inner + conv + heads, bias=config.use_bias)
        self.conv1d = CausalConv1d(conv, config.conv_kernel, config.use_conv_bias)
        self.dt_bias = nn.Parameter(torch.empty(heads))
        self.A_log = nn.Parameter(torch.empty(heads))
        self.D = nn.Parameter(torch.empty(heads))
        self.norm = GatedRMSNorm(inner, config.layer_norm_epsilon, norm_groups or config.n_groups)
        self.out_proj = Linear(inner, config.hidden_size, bias=config.use_bias)

    def forward(self, x: Tensor, state: SSMState, context: Context) -> tuple[Tensor, SSMState]:
        c = self.config
        conv, h = (None, None) if context.fresh else state
        z, uBC, dt = self.in_proj(x).split([c.inner_size, c.conv_size, c.num_heads], dim=-1)
        uBC, conv = self.conv1d(uBC, conv, context)
        u, B, C = uBC.split([c.inner_size, c.n_groups * c.state_size, c.n_groups * c.state_size], dim=-1)
        u, B, C = (
            u.unflatten(-1, (c.num_heads, -1)),
            B.unflatten(-1, (c.n_groups, -1)),
            C.unflatten(-1, (c.n_groups, -1)),
        )
        o, h = run_ssd(u, *self._delta_and_A(dt), B, C, self.D, h, context)
        return self.out_proj(self.norm(o.flatten(2), z)), SSMState(conv, h)

    def start_from(self, attention: Attention) -> None:
        """Take the projections of the attention that this replaces in a converted model: C is its q, and B its k."""
        c = self.config
        q, k, _, _ = attention.matrices(c.n_groups, c.state_size, 1)
        _, _, v, out = attention.matrices(c.num_heads, 1, c.head_dim)
        next(self.in_proj.parameters())[c.inner_size : -c.num_heads] = torch.cat((v, k, q))
        next(self.out_proj.parameters()).copy_(out)
        self.conv1d.start_as_identity()

    def _delta_and_A(self, dt: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, length, H) and (H), in float32 at least."""
        c = self.config
        delta = step_sizes(widened(dt), self.dt_bias, softplus=True, limit=c.time_step_limit, ratio=c.delta_ratio)
        return delta, -widened(self.A_log).exp()

    def log_decay(self, x: Tensor, state: SSMState, context: Context) -> Tensor:
        delta, A = self._delta_and_A(self.in_proj(x)[..., -self.config.num_heads :])
        return delta * bounded_rates(A)

    def zero_state(self, batch: int, device: torch.device) -> SSMState:
        c = self.config
        conv = torch.zeros(batch, c.conv_size, c.conv_kernel - 1, device=device)
        return SSMState(conv, conv.new_zeros(batch, c.num_heads, c.head_dim, c.state_size))

    def flops_per_token(self, length: int) -> float:
        """SSD counts as writing and reading the state, the least that it needs."""
        return matrix_flops(self) + 3 * 4 * self.config.inner_size * self.config.state_size

    def shared_bytes(self, length: int, itemsize: int) -> int:
        """Two gradients of the state go back for each that comes."""
        return super().shared_bytes(length, itemsize) + int(self.blank_state.ssm.nbytes) // 2


def init_mamba2_weight(config: Mamba2Config, name: str, weight: Tensor) -> None:
    match name.split(".")[-2:]:
        case ["embeddings", _]:
            weight.normal_(std=config.initializer_range)
        case [*_, "A_log"]:
            weight.copy_(torch.arange(1.0, config.num_heads + 1, device=weight.device).log())
        case [*_, "dt_bias"]:
            init_step_bias(weight, config.time_step_min, config.time_step_max, config.time_step_floor)
        case ["conv1d", _]:
            weight.uniform_(-(config.conv_kernel**-0.5), config.conv_kernel**-0.5)
        case [_, "bias"]:
            weight.zero_()
        case _ if weight.dim() == 1:  # D, or a norm
            weight.fill_(1)
        case [module, _]:
            rescaled = module == "out_proj" and config.rescale_prenorm_residual
            bound = (weight.shape[1] * (config.num_hidden_layers if rescaled else 1)) ** -0.5
            weight.uniform_(-bound, bound)


def _published(width: int, layers: int) -> Mamba2Config:
    sizes = dict(hidden_size=width, num_hidden_layers=layers, num_heads=width // 32, pad_vocab_size_multiple=16)
    return build_config(Mamba2Config, STATE_SPACES_DEFAULTS | sizes)


class Mamba2(Mamba2Format, CausalModel):
    family = "mamba2"
    config_class = Mamba2Config
    config: Mamba2Config
    presets: ClassVar[Mapping[str, Mamba2Config]] = {
        "mamba2-tiny": Mamba2Config(
            128, 4, num_heads=8, head_dim=32, state_size=16, n_groups=1, tie_word_embeddings=True, **BYTES
        ),
        "mamba2-130m": _published(768, 24),
        "mamba2-370m": _published(1024, 48),
        "mamba2-780m": _published(1536, 48),
        "mamba2-1.3b": _published(2048, 48),
        "mamba2-2.7b": _published(2560, 64),
    }

    def __init__(self, config: Mamba2Config) -> None:
        c, width, eps = config, config.hidden_size, config.layer_norm_epsilon
        blocks = [Block(RMSNorm(width, eps), Mamba2Mixer(c)) for _ in range(c.num_hidden_layers)]
        stack = Stack(blocks, RMSNorm(width, eps), blank_embeddings(c.padded_vocab_size, width), c.residual_in_fp32)
        super().__init__(config, stack, tied=c.tie_word_embeddings)

    def init_weight(self, name: str, weight: Tensor) -> None:
        init_mamba2_weight(self.config, name, weight)

    def decays(self, name: str) -> bool:
        return not name.endswith((".A_log", ".D", ".dt_bias"))
