"""Qwen3.5-MoE and Qwen3-Next: Qwen3.5's mixers, with softmax experts and a gated shared one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from ..config import require_positive
from ..hybrid import HybridConfig
from .hybrids import balanced_by_loss
from .pieces import Piece
from .qwen3_5 import TINY, Qwen35, Qwen35Config


@dataclass(frozen=True, kw_only=True)
class Qwen35MoeConfig(Qwen35Config):
    hidden_size: int = 2048
    num_hidden_layers: int = 40
    num_key_value_heads: int | None = 2
    num_experts: int = 256
    num_experts_per_tok: int = 8
    moe_intermediate_size: int = 512
    shared_expert_intermediate_size: int = 512
    router_aux_loss_coef: float = 0.001

    def as_hybrid(self) -> HybridConfig:
        require_positive(self, "num_experts")
        return self._with_experts([True] * self.num_hidden_layers, normalize=True)

    def _with_experts(self, is_sparse: Sequence[bool], normalize: bool) -> HybridConfig:
        dense = Qwen35Config.as_hybrid(self)
        if not any(is_sparse):
            return dense
        require_positive(self, "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size")
        require_positive(self, "router_aux_loss_coef", or_zero=True)
        options = dict(
            experts=self.num_experts, active=self.num_experts_per_tok, expert_width=self.moe_intermediate_size,
            normalize=normalize, shared_width=self.shared_expert_intermediate_size, shared_gate=True,
            **balanced_by_loss(self.router_aux_loss_coef, self.num_experts_per_tok, sum(is_sparse)),
        )  # fmt: skip
        return replace(dense, mlp=tuple("experts" if flag else "swiglu" for flag in is_sparse), mlp_options=options)


@dataclass(frozen=True, kw_only=True)
class Qwen3NextConfig(Qwen35MoeConfig):
    vocab_size: int = 151936
    intermediate_size: int = 5632
    num_hidden_layers: int = 48
    num_experts: int = 512
    num_experts_per_tok: int = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: int = 1  # the layers from one with experts to the next
    mlp_only_layers: tuple[int, ...] | None = None

    def as_hybrid(self) -> HybridConfig:
        require_positive(self, "decoder_sparse_step")
        require_positive(self, "num_experts", or_zero=True)
        step, dense = self.decoder_sparse_step, self.mlp_only_layers or ()
        is_sparse = [(index + 1) % step == 0 and index not in dense for index in range(self.num_hidden_layers)]
        return self._with_experts(is_sparse if self.num_experts else [], self.norm_topk_prob)


_TINY: dict[str, Any] = TINY | dict(
    num_experts=8, num_experts_per_tok=2, moe_intermediate_size=64, shared_expert_intermediate_size=128,
    router_aux_loss_coef=0.02,
)  # fmt: skip


class Qwen35Moe(Qwen35):
    family = "qwen3_5_moe"
    config_class: ClassVar[type[Any]] = Qwen35MoeConfig
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_moe_text", "qwen3_5_moe")
    architecture = "Qwen3_5MoeForCausalLM"
    expert_names: ClassVar = {
        r"mlp\.up_proj\.weight": "mlp.experts.gate_up_proj",
        r"mlp\.down_proj\.weight": "mlp.experts.down_proj",
        r"mlp\.router": "mlp.gate",
        r"mlp\.shared": "mlp.shared_expert",
    }
    expert_pieces = ("gate_proj", "up_proj")
    presets: ClassVar = {"qwen3.5-moe-tiny": Qwen35MoeConfig(**_TINY)}
    ignored_keys = Qwen35.ignored_keys | {"output_router_logits"}


class Qwen3Next(Qwen35Moe):
    family = "qwen3_next"
    config_class = Qwen3NextConfig
    model_types = ("qwen3_next",)
    architecture = "Qwen3NextForCausalLM"
    presets: ClassVar = {"qwen3-next-tiny": Qwen3NextConfig(**_TINY)}
    unset_keys = ("use_sliding_window",)

    def pieces(self, name: str) -> Sequence[Piece]:
        """Its files join the delta rule's four projections in two matrices. Each has, for one key head after another,
        that head's rows of q, k, v and z, or of b and a.
        """
        prefix, _, own = self.export_name(name).rpartition(".in_proj_")
        if not prefix:
            return super().pieces(name)
        c, parts = self.config, own.removesuffix(".weight")
        sharing = c.linear_num_value_heads // c.linear_num_key_heads
        keys, values = c.linear_key_head_dim, sharing * c.linear_value_head_dim
        sizes = dict(b=sharing, a=sharing) if parts in ("b", "a") else dict(q=keys, k=keys, v=values, z=values)
        rows = torch.arange(c.linear_num_key_heads * sum(sizes.values()), device="cpu").view(c.linear_num_key_heads, -1)
        rows_of = dict(zip(sizes, rows.split([*sizes.values()], 1), strict=True))
        there = torch.cat([rows_of[part].flatten() for part in parts])
        return [Piece(f"{prefix}.in_proj_{''.join(sizes)}.weight", (rows.numel(), c.hidden_size), there=there)]
