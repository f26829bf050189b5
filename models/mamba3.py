"""Mamba-3 (arXiv 2603.15569), single-input: SSD with the trapezoid rule and a state that rotates, and no convolution.

There are H heads of P channels, G groups of adjacent heads and F angles, and N = d_state. Each token x goes through

    z, v, B, C, dt, a, trap, θ = in_proj(x)      z, v: (H, P); B, C: (G, N); dt, a, trap: (H); θ: (F)

and then each head computes, with a prime on what belongs to the token before,

    Δ = softplus(dt + dt_bias)      α = exp(−Δ·A_activation(a))      λ = sigmoid(trap)
    φ = φ' + π·tanh(θ)·Δ                         (F); angle i rotates the channels 2i and 2i + 1
    k = rotate(B_norm(B) + B_bias, φ)            (N)
    q = rotate(C_norm(C) + C_bias, φ)            (N)
    h = α·(h' + (1 − λ)·Δ·v'·k'ᵀ) + λ·Δ·v·kᵀ     (P, N)
    o = h·q + D·v                                (P)

The output is out_proj(o⊙silu(z)). Each v·kᵀ is written twice, by its own token and by the next. SSD writes it once with
the sum of the two weights, and lets the token itself read only its own part.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from ..kernels.norm import rms_norm
from ..kernels.pointwise import gated
from ..kernels.runtime import compute_dtype
from .causal import CausalModel, blank_embeddings
from .config import require_positive
from .errors import ModelError
from .formats.mamba3 import Mamba3Format
from .layers import MLP, Block, Context, Linear, Mixer, RMSNorm, Stack
from .layers.mixer import matrix_flops
from .layers.scans import previous_and_last, run_general_ssd, run_rotation
from .mamba import init_step_bias

EPS = 1e-5


@dataclass(frozen=True)
class Mamba3Config:
    """state-spaces' config.json, with the keys of its `ssm_cfg` at the top level."""

    d_model: int = 768
    n_layer: int = 12
    d_intermediate: int = 0  # of the MLP after each mixer, rounded up to a multiple of 128; 0 for none
    vocab_size: int = 50277
    pad_vocab_size_multiple: int = 8
    residual_in_fp32: bool = True
    tie_embeddings: bool = True
    d_state: int = 128
    expand: int | float = 2
    headdim: int = 64
    ngroups: int = 1
    rope_fraction: float = 0.5  # of the state's channels that rotate
    dt_min: float = 0.001
    dt_max: float = 0.1
    dt_init_floor: float = 1e-4
    A_floor: float = 1e-4
    # What makes the decay rate positive: 1 + a above 0 and 1 / (1 − a) below or, as before June 2026, softplus.
    A_activation: Literal["heavy_tail", "softplus"] = "heavy_tail"
    is_outproj_norm: bool = False  # normalise each head before the gate
    is_mimo: bool = False
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None
    dropout: float = field(default=0.0, compare=False)  # training refuses any but 0

    def __post_init__(self) -> None:
        if self.is_mimo:
            raise ModelError("Mamba-3's MIMO form (is_mimo) is not supported; use a SISO model")
        sizes = ("d_model", "n_layer", "vocab_size", "pad_vocab_size_multiple", "d_state", "headdim", "ngroups")
        require_positive(self, *sizes, "expand", "d_inner", "dt_min", "dt_max")
        require_positive(self, "d_intermediate", "dt_init_floor", "A_floor", "dropout", or_zero=True)
        if self.d_inner % (self.headdim * self.ngroups):
            raise ModelError(
                f"{self.ngroups} groups of heads of {self.headdim} do not fill {self.d_inner} channels, "
                "which is expand × d_model; change one of those, headdim or ngroups"
            )
        if not 0 <= self.rope_fraction <= 1 or self.dt_min > self.dt_max:
            raise ModelError("rope_fraction must be from 0 to 1, and dt_min at most dt_max")

    @property
    def d_inner(self) -> int:
        return int(self.expand * self.d_model)

    @property
    def heads(self) -> int:
        return self.d_inner // self.headdim

    @property
    def angles(self) -> int:
        return int(self.d_state * self.rope_fraction) // 2


class Mamba3State(NamedTuple):
    """Float32, rows first. The last token's write is kept apart, since part of its weight belongs to the next token."""

    angle: Tensor  # (batch, H, F)
    ssm: Tensor  # (batch, H, P, N)
    last_k: Tensor  # (batch, H, N)
    last_v: Tensor  # (batch, H, P)

    def memory_fields(self) -> tuple[str, ...]:
        return ("ssm",)


class Mamba3Mixer(Mixer):
    fixed_state = context_parallel = True
    roles: ClassVar = {"B_bias": "vector", "C_bias": "vector"}

    def __init__(self, config: Mamba3Config) -> None:
        super().__init__()
        self.config = c = config
        # z, v, B, C, then dt, a and trap together, then θ
        self._splits = [c.d_inner, c.d_inner, c.ngroups * c.d_state, c.ngroups * c.d_state, 3 * c.heads, c.angles]
        self.in_proj = Linear(c.d_model, sum(self._splits), bias=False)
        self.dt_bias, self.D = nn.Parameter(torch.empty(c.heads)), nn.Parameter(torch.empty(c.heads))
        self.B_bias, self.C_bias = (nn.Parameter(torch.empty(c.heads, 1, c.d_state)) for _ in range(2))
        self.B_norm, self.C_norm = RMSNorm(c.d_state, EPS), RMSNorm(c.d_state, EPS)
        self.norm = _HeadNorm(c.d_inner, c.heads) if c.is_outproj_norm else None
        self.out_proj = Linear(c.d_inner, c.d_model, bias=False)

    def forward(self, x: Tensor, state: Mamba3State, context: Context) -> tuple[Tensor, Mamba3State]:
        c, mask = self.config, context.mask
        x = x if mask is None else x.where(mask[..., None], 0)  # so that padding holds only finite numbers below
        z, v, B, C, gates, theta = self.in_proj(x).split(self._splits, -1)
        v, (step, log_decay, trapezoid) = v.unflatten(-1, (c.heads, c.headdim)), self._steps(gates, mask)
        B, C = self.B_norm(B.unflatten(-1, (c.ngroups, -1))), self.C_norm(C.unflatten(-1, (c.ngroups, -1)))
        rate, biases = math.pi * theta.to(step.dtype).tanh(), (self.B_bias.squeeze(1), self.C_bias.squeeze(1))
        k, q, phase = run_rotation(B, C, *biases, rate, step, state.angle, context)

        own = trapezoid * step
        total, first = _write_weights(own, step - own, context)
        k_before, last_k = previous_and_last(k, state.last_k, context)
        v_before, last_v = previous_and_last(v, state.last_v, context)
        pending = first[..., None] * v_before, k_before
        o, h = run_general_ssd(v, log_decay, total, own, k, q, self.D, state.ssm, pending, context)
        o = o.flatten(2) if self.norm is None else self.norm(o.flatten(2))
        return self.out_proj(gated(o, z)), Mamba3State(phase, h, last_k.to(h.dtype), last_v.to(h.dtype))

    def _steps(self, gates: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Δ, which is 0 on padding, log α and λ. Each is (batch, length, H)."""
        dt, a, trap = gates.to(compute_dtype(gates, self.dt_bias)).chunk(3, -1)
        step = softplus(dt + self.dt_bias)
        step = step if mask is None else step.where(mask[..., None], 0)
        rate = softplus(a) if self.config.A_activation == "softplus" else (1 + a).where(a >= 0, 1 / (1 + a.abs()))
        return step, -rate.clamp(min=self.config.A_floor) * step, trap.sigmoid()

    def log_decay(self, x: Tensor, state: Mamba3State, context: Context) -> Tensor:
        return self._steps(self.in_proj(x).split(self._splits, -1)[4], None)[1]

    def zero_state(self, batch: int, device: torch.device) -> Mamba3State:
        c = self.config
        shapes = (c.angles,), (c.headdim, c.d_state), (c.d_state,), (c.headdim,)
        return Mamba3State(*(torch.zeros(batch, c.heads, *shape, device=device) for shape in shapes))

    def flops_per_token(self, length: int) -> float:
        return matrix_flops(self.in_proj) + matrix_flops(self.out_proj) + 12 * self.config.d_inner * self.config.d_state

    def shared_bytes(self, length: int, itemsize: int) -> int:
        """Two gradients of the state go back for each that comes, and phases are float64."""
        blank = self.blank_state
        return super().shared_bytes(length, itemsize) + int(blank.ssm.nbytes // 2 + blank.angle.nbytes)


class _HeadNorm(RMSNorm):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, EPS)
        self.heads = heads

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return rms_norm(x, self.weight, eps=self.eps, groups=self.heads)


def _write_weights(own: Tensor, earlier: Tensor, context: Context) -> tuple[Tensor, Tensor]:
    """The total weight of each token's write, (batch, length, H), and that of the pending write, (batch, H).

    A token gives the weight `own` to its own write and `earlier` to that of the real token before it in its document.
    """
    reset, mask, length = context.reset, context.mask, own.shape[1]
    if reset is not None:
        earlier = earlier.masked_fill(reset[..., None], 0)
    if length == 1:
        return own, earlier[:, 0]
    earlier = pad(earlier, (0, 0, 0, 1))
    if mask is None:
        return own + earlier[:, 1:], earlier[:, 0]
    places = torch.arange(length + 1, device=mask.device).where(pad(mask, (0, 1)), length)
    earlier = earlier.take_along_dim(places.flip(1).cummin(1).values.flip(1)[..., None], 1)  # of the next real token
    return own + earlier[:, 1:].where(mask[..., None], 0), earlier[:, 0]


def init_mamba3_weight(config: Mamba3Config, name: str, weight: Tensor) -> None:
    match name.split(".")[-2:]:
        case ["embeddings", _]:
            weight.normal_(std=0.02)
        case [*_, "dt_bias"]:
            init_step_bias(weight, config.dt_min, config.dt_max, config.dt_init_floor)
        case [module, _] if weight.dim() == 2:
            branches = (
                config.n_layer * (2 if config.d_intermediate else 1) if module in ("out_proj", "down_proj") else 1
            )
            weight.uniform_(-(bound := (weight.shape[1] * branches) ** -0.5), bound)
        case _:
            weight.fill_(1)


class Mamba3(Mamba3Format, CausalModel):
    family = "mamba3"
    config_class = Mamba3Config
    config: Mamba3Config
    presets: ClassVar[Mapping[str, Mamba3Config]] = {
        "mamba3-tiny": Mamba3Config(128, 4, vocab_size=257, d_state=16, headdim=32, eos_token_id=256),
        "mamba3-siso-187m": Mamba3Config(768, 12, 1536, 128256, bos_token_id=128000, eos_token_id=128001),
    }

    def __init__(self, config: Mamba3Config) -> None:
        c, inner = config, config.d_intermediate + -config.d_intermediate % 128

        def block() -> Block:
            mlp: Any = (RMSNorm(c.d_model, EPS), MLP(c.d_model, inner, joined="up_gate")) if inner else ()
            return Block(RMSNorm(c.d_model, EPS), Mamba3Mixer(c), *mlp)

        embeddings = blank_embeddings(c.vocab_size + -c.vocab_size % c.pad_vocab_size_multiple, c.d_model)
        stack = Stack([block() for _ in range(c.n_layer)], RMSNorm(c.d_model, EPS), embeddings, c.residual_in_fp32)
        super().__init__(config, stack, tied=c.tie_embeddings)

    def init_weight(self, name: str, weight: Tensor) -> None:
        init_mamba3_weight(self.config, name, weight)

    def decays(self, name: str) -> bool:
        return not name.endswith((".D", ".dt_bias"))
