"""A mixture of experts (Shazeer et al. 2017) in which no token is dropped. With E experts, each token x goes through

    p = softmax(W x), or sigmoid(W x)                    (E), in float32
    chosen = the `active` largest of p + bias
    g = scale · p[chosen] / Σ p[chosen]                  or without the division
    y = Σ g_e · down_e(f(up_e x)) + shared(x)            over the chosen experts

The usual loss that balances the experts is a product of two means over a batch, so it would change with the way that
the batch is divided. Both kinds of balancing here use the loads of the whole previous update instead:

    bias    after each update, bias += rate · sign(mean load − load)     (Wang et al. 2024)
    loss    each token adds rate · E · Σ shares_e · p_e / Σ p            (Fedus et al. 2022, with the earlier shares)

This file uses only what a user's own MLP can.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..kernels.linear import linear
from ..kernels.runtime import widened
from ..kernels.runtime.autocast import without_autocast
from .config import build_config, require_multiple, require_positive
from .errors import ModelError
from .layers import MLP, Context, ExpertLinear, Linear, register_mlp
from .layers.mixer import matrix_flops
from .layers.mlp import Activation, activate

USUAL_RATES = {"bias": 1e-3, "loss": 1e-2, "none": 0.0}


@dataclass(frozen=True)
class ExpertsConfig:
    d_model: int
    expert_width: int
    experts: int = 8
    active: int = 2
    activation: Activation = "swiglu"
    router: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool | None = None  # by default unless one expert is active, whose router would then never learn
    scale: float = 1.0
    groups: int = 1  # of adjacent experts. A token chooses within the `active_groups` whose two best score highest
    active_groups: int = 1
    balance: Literal["bias", "loss", "none"] = "bias"
    balance_rate: float | None = None
    shared_width: int = 0  # of an MLP that every token goes through
    shared_gate: bool = False  # multiply that by the sigmoid of a linear map of x
    bias: bool = False  # in the shared MLP
    joined: bool = False  # one matrix gives the shared MLP's gate and value

    def __post_init__(self) -> None:
        require_positive(self, "expert_width", "experts", "active", "scale", "groups", "active_groups")
        require_positive(self, "balance_rate", "shared_width", or_zero=True)
        require_multiple(self, "experts", "groups")
        if self.active_groups > self.groups or self.groups > max(1, self.experts // 2):
            raise ModelError("active_groups must not exceed groups, and each group needs at least two experts")
        if self.active > (open_to_it := self.experts // self.groups * self.active_groups):
            raise ModelError(f"active ({self.active}) exceeds the {open_to_it} experts that a token can choose from")
        if self.shared_gate and not self.shared_width:
            raise ModelError("shared_gate needs a shared expert; give it a shared_width")

    @property
    def rate(self) -> float:
        return USUAL_RATES[self.balance] if self.balance_rate is None else self.balance_rate


class Router(nn.Module):
    """Chooses each token's experts. Its weight is no `Linear`, so it gets neither an adapter nor 16 bits under FSDP."""

    keeps_float32 = ("bias",)
    bias: Tensor
    shares: Tensor  # of the previous update's choices

    def __init__(self, config: ExpertsConfig) -> None:
        super().__init__()
        c = self.config = config
        self.weight = nn.Parameter(torch.empty(c.experts, c.d_model).uniform_(-(c.d_model**-0.5), c.d_model**-0.5))
        if c.balance == "bias":
            self.register_buffer("bias", torch.zeros(c.experts))
        if c.balance == "loss":
            self.register_buffer("shares", torch.full((c.experts,), 1 / c.experts))

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The chosen experts, which are −1 on padding, and their weights. Both are (batch, length, active)."""
        c = self.config
        with without_autocast(x.device):  # 16 bits would turn many near ties the other way
            logits = linear(widened(x), widened(self.weight))
        scores = logits.softmax(-1) if c.router == "softmax" else logits.sigmoid()
        chosen = self._within_groups(scores + self.bias if c.balance == "bias" else scores).topk(c.active).indices
        gates = scores.gather(-1, chosen)
        if c.active > 1 if c.normalize is None else c.normalize:
            gates = gates / (gates.sum(-1, keepdim=True) + 1e-20)
        if context.reporting:
            context.count("load", torch.zeros_like(scores).scatter(-1, chosen, 1.0))
            if c.balance == "loss":
                context.add_loss("balance", (scores * (c.rate * c.experts * self.shares)).sum(-1) / scores.sum(-1))
        return chosen if context.mask is None else chosen.where(context.mask[..., None], -1), gates * c.scale

    def _within_groups(self, scores: Tensor) -> Tensor:
        """`scores` with −∞ outside each token's best groups."""
        if (c := self.config).active_groups == c.groups:
            return scores
        by_group: Tensor = scores.unflatten(-1, (c.groups, -1))
        merits = by_group.topk(2).values.sum(-1)
        is_out = merits < merits.topk(c.active_groups).values[..., -1:]
        return by_group.masked_fill(is_out[..., None], -torch.inf).flatten(-2)

    def after_update(self, counts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The balancing step. It logs the busiest and the idlest expert's load, as multiples of the mean load."""
        load = counts["load"]
        relative = load / load.mean().clamp(min=1e-30)
        if self.config.balance == "loss":
            self.shares.copy_(relative / len(load), non_blocking=True)
        elif self.config.balance == "bias" and self.weight.requires_grad:  # a frozen router keeps its choices
            self.bias.add_((load.mean() - load).sign().to(self.bias, non_blocking=True), alpha=self.config.rate)
        return {"max_load": relative.max(), "min_load": relative.min()}


@register_mlp("experts")
class Experts(nn.Module):
    """`options` are fields of `ExpertsConfig`. Unless they say otherwise, each expert is `width` wide."""

    option_names = tuple(ExpertsConfig.__dataclass_fields__)[1:]

    def __init__(self, d_model: int, width: int, **options: Any) -> None:
        super().__init__()
        c = self.config = build_config(ExpertsConfig, {"d_model": d_model, "expert_width": width} | options)
        self.router = Router(c)
        self.up_proj = ExpertLinear(c.experts, c.active, d_model, c.expert_width * (1 + (c.activation == "swiglu")))
        self.down_proj = ExpertLinear(c.experts, c.active, c.expert_width, d_model)
        joined: Any = "gate_up" if c.joined else None
        self.shared = MLP(d_model, c.shared_width, c.bias, c.activation, joined) if c.shared_width else None
        self.shared_gate = Linear(d_model, 1, bias=False) if c.shared_gate else None

    def forward(self, x: Tensor, context: Context) -> Any:
        chosen, gates = self.router(x, context)
        inner = activate(self.config.activation, self.up_proj(x[..., None, :], chosen))  # (batch, length, active, n)
        y = self.down_proj(inner * gates[..., None].to(inner.dtype), chosen, summed=True)
        if self.shared is None:
            return y
        return y + (self.shared(x) if self.shared_gate is None else self.shared(x) * self.shared_gate(x).sigmoid())

    def flops_per_token(self, length: int) -> float:
        return matrix_flops(self)
