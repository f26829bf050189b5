"""The denoiser of cloneofsimo/d3pm: a bidirectional transformer whose norms and gates are steered by the time step."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...kernels.runtime import widened
from ..base import IGNORE, Output, check_inputs, logits_output
from ..config import require_positive
from ..errors import ModelError
from ..formats.d3pm import D3PMFormat
from ..layers import MLP, Attention, AttentionConfig, Context, LayerNorm, Linear
from ..layers.rope import Rope
from .process import Chain, Diffusion, ReverseForm, Schedule
from .sampling import continue_prompts

TIME_FEATURES = 256


@dataclass(frozen=True)
class D3PMConfig:
    N: int = 256  # symbols
    dim: int = 512
    n_layers: int = 5
    n_heads: int = 16
    multiple_of: int = 256
    ffn_dim_multiplier: float | None = None
    norm_eps: float = 1e-5
    learn_gating: bool = False
    chain: Chain = "uniform"
    schedule: Schedule | None = None  # cosine for the uniform chain, linear for the absorbing one
    timesteps: int = 1000
    reverse_form: ReverseForm = "mixture"
    seq_length: int = 256  # of training; only a default for sampling and evaluation

    @staticmethod
    def sized(key: str, size: int, c: Any) -> dict[str, Any]:
        return {"n_layers" if key == "n_layer" else "dim": size}

    def __post_init__(self) -> None:
        require_positive(self, "N", "dim", "n_layers", "n_heads", "multiple_of", "norm_eps", "seq_length")
        require_positive(self, "ffn_dim_multiplier")
        require_positive(self, "ffn_dim")  # which is computed from the keys above
        if self.dim % (2 * self.n_heads):
            raise ModelError(f"dim {self.dim} does not split into {self.n_heads} heads of even width")
        self.process()

    @property
    def ffn_dim(self) -> int:
        width = int(8 * self.dim // 3 * (1 if self.ffn_dim_multiplier is None else self.ffn_dim_multiplier))
        return -(-width // self.multiple_of) * self.multiple_of

    @property
    def time_dim(self) -> int:
        return min(self.dim, 1024)

    def process(self) -> Diffusion:
        default: Schedule = "linear" if self.chain == "absorbing" else "cosine"
        return Diffusion(self.N, self.timesteps, self.chain, self.schedule or default, self.reverse_form)


class D3PM(D3PMFormat):
    family = "d3pm"
    config_class = D3PMConfig
    presets: ClassVar[Mapping[str, Any]] = {
        "d3pm-87m": D3PMConfig(dim=768, n_layers=8),
        "d3pm-31m": D3PMConfig(dim=512, n_layers=6),
        "d3pm-demo": D3PMConfig(dim=64, n_layers=3, n_heads=2, multiple_of=32, chain="absorbing", seq_length=64),
    }
    causal = False

    def __init__(self, config: D3PMConfig) -> None:
        super().__init__(config)
        self.vocab_size = config.N
        self.byte_ids = {"eos_id": None} if config.N == 256 else None
        self.process = config.process()
        self.embedder = nn.Embedding(self.process.states, config.dim)
        self.t_embedder = TimeEmbedder(config.time_dim)
        self.layers = nn.ModuleList(ModulatedBlock(config) for _ in range(config.n_layers))
        self.final_layer = Head(config)
        self.init_weights()

    def forward(
        self,
        input_ids: Tensor,
        *,
        t: Tensor | int | None = None,
        targets: Tensor | None = None,
        mask: Tensor | None = None,
        output_hidden_states: bool = False,
    ) -> Output:
        """Logits (batch, length, N) of the clean symbol at each position, given the noisy ones at times `t` (batch,).

        `targets` are the clean symbols, unshifted, and give the cross-entropy. Padding is out of attention and loss.
        """
        check_inputs(input_ids, self.process.states, targets=targets, mask=mask)
        time = self.t_embedder(self._times(t, input_ids))
        hidden, context = self.embedder(input_ids), Context(mask=None if mask is None else mask.bool(), fresh=True)
        streams = []
        for layer in self.layers:
            if output_hidden_states:
                streams.append(hidden)
            hidden = layer(hidden, time, context)
        if targets is not None and mask is not None:
            targets = targets.masked_fill(~mask.bool(), IGNORE)
        output = logits_output(self.final_layer(hidden, time, input_ids), None, targets)
        return output._replace(hidden_states=(*streams, hidden)) if output_hidden_states else output

    def _times(self, t: Tensor | int | None, input_ids: Tensor) -> Tensor:
        if t is None:
            raise ModelError("a diffusion model needs the time step: call model(noisy_ids, t=t)")
        times = torch.as_tensor(t, device=input_ids.device)
        if times.shape not in ((), input_ids.shape[:1]):
            raise ModelError(f"t must be one time or one per row ({len(input_ids)}), not {tuple(times.shape)}")
        readable = times.device.type == "cpu" and not torch.compiler.is_compiling()
        if readable and ((times < 0) | (times > self.config.timesteps)).any():
            raise ModelError(f"t must be from 0 to {self.config.timesteps}, not {times.tolist()}")
        return times.expand(len(input_ids))

    def init_weight(self, name: str, weight: Tensor) -> None:
        owner, _, kind = name.rpartition(".")
        module = self.get_submodule(owner)
        if owner == "final_layer.linear":
            weight.zero_()
        elif isinstance(module, nn.Linear):
            weight.uniform_(-(module.in_features**-0.5), module.in_features**-0.5)
        elif isinstance(module, nn.Embedding):
            weight.normal_()
        else:
            weight.fill_(1.0 if kind == "weight" else 0.0)

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.layers)

    def flops_per_token(self, length: int) -> float:
        config = self.config
        head = config.dim * config.N * (1 + config.learn_gating)
        per_token = config.n_layers * config.dim * (4 * config.dim + 3 * config.ffn_dim + 2 * length) + head
        per_row = config.time_dim * (TIME_FEATURES + config.time_dim + (6 * config.n_layers + 2) * config.dim)
        return float(6 * (per_token + per_row / length))

    def continue_prompts(self, *request: Any) -> Iterator[list[int]]:
        """What `generate` asks of a model that is not causal."""
        return continue_prompts(self, *request)


class TimeEmbedder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(Linear(TIME_FEATURES, width), nn.SiLU(), Linear(width, width))

    def forward(self, t: Tensor) -> Tensor:
        """(batch,) -> (batch, 1, width)."""
        half = TIME_FEATURES // 2
        angles = t[:, None, None].float() * torch.exp(-math.log(10_000) * torch.arange(half, device=t.device) / half)
        embedded: Tensor = self.mlp(torch.cat([angles.cos(), angles.sin()], -1).to(next(self.parameters()).dtype))
        return embedded


class ModulatedBlock(nn.Module):
    """A block whose norms are shifted and scaled, and whose updates are gated, by the time step."""

    def __init__(self, config: D3PMConfig) -> None:
        super().__init__()
        dim, heads = config.dim, config.n_heads
        self.attention_norm = LayerNorm(dim, config.norm_eps)
        self.attention = Attention(
            AttentionConfig(dim, heads, heads, dim // heads, rope=Rope(adjacent=True), causal=False, qk_norm="layer")
        )
        self.ffn_norm = LayerNorm(dim, config.norm_eps)
        self.feed_forward = MLP(dim, config.ffn_dim)
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), Linear(config.time_dim, 6 * dim))

    def forward(self, hidden: Tensor, time: Tensor, context: Context) -> Tensor:
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = self.adaLN_modulation(time).to(hidden.dtype).chunk(6, -1)
        update, _ = self.attention(modulate(self.attention_norm(hidden), shift, scale), None, context)
        hidden = torch.addcmul(hidden, gate, update)
        update = self.feed_forward(modulate(self.ffn_norm(hidden), ffn_shift, ffn_scale))
        return torch.addcmul(hidden, ffn_gate, update)


class Head(nn.Module):
    def __init__(self, config: D3PMConfig) -> None:
        super().__init__()
        self.symbols, self.gated = config.N, config.learn_gating
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), Linear(config.time_dim, 2 * config.dim))
        self.linear = Linear(config.dim, config.N * (1 + config.learn_gating))

    def forward(self, hidden: Tensor, time: Tensor, noisy: Tensor) -> Tensor:
        """The noisy symbol's own logit is raised by 1, or by a learnt |1 + γ|. A mask symbol raises none."""
        shift, scale = self.adaLN_modulation(time).to(hidden.dtype).chunk(2, -1)
        logits: Tensor = self.linear(modulate(F.layer_norm(hidden, hidden.shape[-1:], eps=1e-6), shift, scale))
        logits = widened(logits)
        index = noisy.long().clamp(max=self.symbols - 1)[..., None]
        skip = (noisy < self.symbols).to(logits.dtype)[..., None]
        if self.gated:
            logits, gamma = logits.chunk(2, -1)
            skip = skip * (1 + gamma.gather(-1, index)).abs()
        return logits.scatter_add(-1, index, skip)


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, x, 1 + scale)
