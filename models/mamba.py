"""Mamba (Gu and Dao 2023), with a state that any call can take and returns.

`delta_ratio` is LongMamba's scaling of the step size. Symbols: d = d_model, E = expand·d, N = d_state, K = d_conv.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ..kernels.linear import linear
from ..kernels.mamba import can_fuse, mamba_block
from ..kernels.scan import selective_scan
from ..kernels.step import Program
from .causal import BYTES, CausalModel, blank_embeddings
from .config import require_positive
from .errors import ModelError
from .formats.mamba import MambaFormat
from .layers import Block, CausalConv1d, Context, LayerNorm, Linear, Mixer, RMSNorm, Stack
from .layers.forget import forgetting
from .layers.linear import is_plain
from .layers.mixer import matrix_flops
from .layers.segments import split_scan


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


class MambaMixer(Mixer):
    fixed_state = context_parallel = True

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
        config = self.config
        conv, ssm = (None, None) if context.fresh else state
        x, z = self.in_proj(x).chunk(2, dim=-1)  # (batch, length, E) each
        plain = is_plain(self.dt_proj)  # then the scan adds the bias, in float32
        scan: Any = partial(split_scan, context.split) if context.split else selective_scan
        with forgetting(x, context, (self.conv1d, CausalConv1d)) as forget:
            x, conv = forget(self.conv1d, x, conv, context)
            low_rank, B, C = self.x_proj(x).split([config.rank, config.d_state, config.d_state], dim=-1)
            y, ssm = scan(
                x,
                forget(linear, low_rank, self.dt_proj.weight) if plain else self.dt_proj(low_rank),
                -self.A_log.to(conv.dtype).exp(),
                B,
                C,
                self.D,
                z,
                delta_bias=self.dt_proj.bias if plain else None,
                delta_softplus=True,
                delta_ratio=config.delta_ratio,
                initial_state=ssm,
                reset=context.reset,
                mask=context.mask,
            )
        return self.out_proj(y), SSMState(conv, ssm)

    def _with_norm(self, norm: Any, x: Tensor, residual: Tensor, state: SSMState, context: Context) -> Any:
        """As `Block` would get it from `norm` and `forward`, in one op. None if that cannot be done."""
        if context.split or not (is_plain(self, MambaMixer) and is_plain(norm, RMSNorm)):
            return None
        wide, conv, narrow, step, out = self.in_proj, self.conv1d, self.x_proj, self.dt_proj, self.out_proj
        if not (is_plain(conv, CausalConv1d) and all(map(is_plain, (wide, narrow, step, out)))):
            return None
        weights = norm.weight, wide.weight, conv.weight, conv.bias, narrow.weight, step.weight, step.bias
        tensors = *weights, self.A_log, self.D, out.weight, *((None, None) if context.fresh else state)
        if not (wide.bias is narrow.bias is out.bias is None and can_fuse(x, residual, tensors)):
            return None
        flags = context.reset, context.mask
        y, residual, *after = mamba_block(x, residual, tensors, *flags, norm.eps, self.config.delta_ratio)
        return y, residual, SSMState(*after)

    def record_step(self, p: Program, x: Tensor, state: SSMState, context: Context) -> tuple[Tensor, SSMState]:
        c, ssm = self.config, p.own(state[1])
        x, z = self.in_proj.record_step(p, x).chunk(2, -1)
        x, conv = self.conv1d.record_step(p, x, state[0])
        low_rank, B, C = self.x_proj.record_step(p, x).split([c.rank, c.d_state, c.d_state], -1)
        step = p.mul(p.apply("softplus", self.dt_proj.record_step(p, low_rank)), c.delta_ratio)
        decay = p.apply("decay", step[..., None], self.A_log)
        y = p.recur(*(one_head[:, None] for one_head in (ssm, decay, p.mul(x, step), B, C)))[:, 0]
        return self.out_proj.record_step(p, p.apply("gate", p.add(y, p.mul(x, self.D)), z)), SSMState(conv, ssm)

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
