"""Mamba-3 (arXiv 2603.15569), single-input: SSD with the trapezoid rule and a state that rotates, and no convolution.

Symbols: H heads of P channels, E = H·P, G groups of B and C, N = d_state, F angles.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu, softplus

from ..kernels.norm import rms_norm
from ..kernels.rotary import rotate
from ..kernels.rotary.reference import within_half_turn
from ..kernels.runtime import compute_dtype
from ..kernels.ssd.op import general_ssd
from ..kernels.step import Program
from .causal import CausalModel, blank_embeddings
from .config import require_positive
from .errors import ModelError
from .formats.mamba3 import Mamba3Format
from .layers import MLP, Block, Context, Linear, Mixer, RMSNorm, Stack
from .layers.mixer import matrix_flops
from .layers.segments import split_ssd
from .layers.split import Split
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

    def __post_init__(self) -> None:
        if self.is_mimo:
            raise ModelError("Mamba-3's MIMO form (is_mimo) is not supported; use a SISO model")
        sizes = ("d_model", "n_layer", "vocab_size", "pad_vocab_size_multiple", "d_state", "headdim", "ngroups")
        require_positive(self, *sizes, "expand", "d_inner", "dt_min", "dt_max")
        require_positive(self, "d_intermediate", "dt_init_floor", "A_floor", or_zero=True)
        if self.d_inner % (self.headdim * self.ngroups):
            raise ModelError(f"{self.ngroups} groups of heads of {self.headdim} do not fill {self.d_inner} channels")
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


class Mamba3Mixer(Mixer):
    fixed_state = context_parallel = True
    roles: ClassVar = {"B_bias": "vector", "C_bias": "vector"}

    def __init__(self, config: Mamba3Config) -> None:
        super().__init__()
        self.config = c = config
        # z, x, B, C, then dt, a and trap, then the angles
        self._splits = [c.d_inner, c.d_inner, c.ngroups * c.d_state, c.ngroups * c.d_state, 3 * c.heads, c.angles]
        self.in_proj = Linear(c.d_model, sum(self._splits), bias=False)
        self.dt_bias, self.D = nn.Parameter(torch.empty(c.heads)), nn.Parameter(torch.empty(c.heads))
        self.B_bias, self.C_bias = (nn.Parameter(torch.empty(c.heads, 1, c.d_state)) for _ in range(2))
        self.B_norm, self.C_norm = RMSNorm(c.d_state, EPS), RMSNorm(c.d_state, EPS)
        self.norm = _HeadNorm(c.d_inner, c.heads) if c.is_outproj_norm else None
        self.out_proj = Linear(c.d_inner, c.d_model, bias=False)

    def forward(self, x: Tensor, state: Mamba3State, context: Context) -> tuple[Tensor, Mamba3State]:
        """h = α·(h + b·w_before) + γ·w, with w = x·kᵀ. So a token's w enters SSD once, as γ plus the next token's b."""
        c, reset, mask, split = self.config, context.reset, context.mask, context.split
        z, x, B, C, gates, angle = self.in_proj(x).split(self._splits, -1)
        step, log_decay, trapezoid = self._steps(gates, mask)
        B, C = self.B_norm(B.unflatten(-1, (c.ngroups, -1))), self.C_norm(C.unflatten(-1, (c.ngroups, -1)))
        rate, biases = math.pi * angle.to(step.dtype).tanh(), (self.B_bias.squeeze(1), self.C_bias.squeeze(1))
        entering, phase = _split_phase(split, state.angle, rate, step) if split else (state.angle, None)
        k, q, turned = rotate(B, C, *biases, rate, step, initial_phase=entering, reset=reset)

        own, x = trapezoid * step, x.unflatten(-1, (c.heads, c.headdim))
        coming = _next_real(step - own, mask)  # b
        later = coming[:, 1:] if mask is None else coming[:, 1:] * mask[..., None]
        (k_before, last_k), (v_before, last_v) = _ends(k, state.last_k, context), _ends(x, state.last_v, context)
        pending = None if context.fresh else (coming[:, 0, :, None] * v_before)[..., None] * k_before[:, :, None]

        def run(start: Tensor) -> tuple[Tensor, Tensor]:
            entering = None if pending is None else start + pending
            return general_ssd(x, log_decay, own + later, own, k, q, self.D, initial_state=entering, reset=reset)

        y, ssm = split_ssd(split, run, state.ssm, x, own + later, log_decay, k, q, pending) if split else run(state.ssm)
        y = y.flatten(2) if self.norm is None else self.norm(y.flatten(2))
        state = Mamba3State(turned if phase is None else phase, ssm, last_k.to(ssm.dtype), last_v.to(ssm.dtype))
        return self.out_proj(y * silu(z)), state

    def record_step(self, p: Program, x: Tensor, state: Mamba3State, context: Context) -> tuple[Tensor, Mamba3State]:
        c, (phase, ssm, last_k, last_v) = self.config, map(p.own, state)
        z, x, B, C, gates, angle = self.in_proj.record_step(p, x).split(self._splits, -1)
        x, (dt, a, trap) = x.unflatten(-1, (c.heads, -1)), gates.chunk(3, -1)
        step = p.apply("softplus", p.add(dt, self.dt_bias))
        decay = p.apply("exp", p.mul(p.mul(p.apply("max", p.apply(c.A_activation, a), c.A_floor), step), -1))
        own = p.mul(p.apply("sigmoid", trap), step)
        turn = p.mul(p.mul(p.apply("tanh", angle), math.pi)[:, None], step[..., None])
        p.apply("within_half_turn", p.add(phase, turn), out=phase)
        cos, sin = p.apply("cos", phase), p.apply("sin", phase)

        def turned(shared: Tensor, norm: RMSNorm, bias: Tensor) -> Tensor:
            shared = norm.record_step(p, shared.unflatten(-1, (c.ngroups, -1))).flatten(0, 1)[:, None]
            by_head = p.apply("copy", shared.expand(-1, c.heads // c.ngroups, -1)).view(last_k.shape)
            return p.rotate(p.add(by_head, bias.squeeze(1)), cos, sin, adjacent=True)

        k, q = turned(B, self.B_norm, self.B_bias), turned(C, self.C_norm, self.C_bias)
        before = p.mul(last_v, p.mul(p.apply("sub", step, own), decay)[..., None])
        p.recur(ssm, decay[..., None, None], before, last_k, q)
        y = p.add(p.recur(ssm, ssm.new_ones(()), p.mul(x, own[..., None]), k, q), p.mul(x, self.D[:, None])).flatten(1)
        p.apply("copy", k, out=last_k)
        p.apply("copy", x, out=last_v)
        y = p.apply("gate", y if self.norm is None else self.norm.record_step(p, y), z)
        return self.out_proj.record_step(p, y), Mamba3State(phase, ssm, last_k, last_v)

    def _steps(self, gates: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Δ, which is 0 on padding, A·Δ and λ. Each is (batch, length, H)."""
        dt, a, trap = gates.to(compute_dtype(gates, self.dt_bias)).chunk(3, -1)
        step = softplus(dt + self.dt_bias)
        step = step if mask is None else step * mask[..., None]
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

    def record_step(self, p: Program, x: Tensor) -> Tensor:
        return p.mul(p.norm(x.view(p.rows, self.heads, -1), self.eps).flatten(1), self.weight)


def _next_real(values: Tensor, mask: Tensor | None) -> Tensor:
    """(batch, length + 1, H): the value of the first real token from each place on, and 0 if there is none."""
    values = pad(values, (0, 0, 0, 1))
    if mask is None:
        return values
    places = torch.arange(mask.shape[1] + 1, device=mask.device).where(pad(mask, (0, 1)), mask.shape[1])
    return values.take_along_dim(places.flip(1).cummin(1).values.flip(1)[..., None], 1)


def _ends(values: Tensor, before: Tensor, context: Context) -> tuple[Tensor, Tensor]:
    """The real token before `values`, (batch, length, H, ...), and the row's last, as a copy that pins nothing."""
    if context.split:
        before, last = context.split.halo(values, before[:, None])
        return before[:, 0], last[:, 0]
    if (mask := context.mask) is None:
        return before, values[:, -1].clone()
    last = (mask * torch.arange(mask.shape[1], device=mask.device)).amax(1)
    return before, values[torch.arange(len(mask), device=mask.device), last].where(mask.any(1)[:, None, None], before)


def _split_phase(split: Split, start: Tensor, rate: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    """The phase that enters this segment and the one that ends the row. As in `rotate`, the sums are in float64."""
    if split.reset is not None:
        documents = split.own(split.reset).cumsum(1)
        step = step * (documents == documents[:, -1:])[..., None]
    turned = step.double().mT @ rate.double()
    entering, final = split.chain(start, turned.new_ones(len(turned), 1, 1), turned)
    return within_half_turn(entering).to(step.dtype), within_half_turn(final).to(step.dtype)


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
