"""The architectures that llama.cpp runs: for each, its sizes, and its weights in llama.cpp's names and layouts.

They are read from the config and the weights that transformers would get. The `gguf` library knows most of the names.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import gguf
import torch
from torch import Tensor

from ...models.base import LanguageModel, named_weights
from ...models.formats.llama import import_rope
from ...models.layers.rope import RopeScaling
from ...utils.errors import UserError
from .stock_model import is_built_in

Named = Iterator[tuple[str, Tensor]]
_ATTENTION = ("attention", "full_attention")
_ANY_LENGTH = 2**20  # the context length of a model that has no positions


class Architecture:
    """A method that takes a `part` gets a GGUF name without its block, such as `attn_q.weight`."""

    name: str
    fixed: ClassVar[Mapping[str, Any]] = {}  # config keys, and the only value of each that llama.cpp computes
    renames: ClassVar[Mapping[str, str]] = {}  # patterns for weights that the `gguf` library lacks or names otherwise
    needs_zero_bias = False  # llama.cpp's Mambas always add a bias to the convolution

    def __init__(self, config: Any, weights: Mapping[str, Tensor]) -> None:
        self.config, self.weights = config, weights
        for key, value in self.fixed.items():
            self.require(getattr(config, key, value) in (value, None), key, f"only {value}")

    def require(self, holds: bool, key: str, what: str) -> None:
        if not holds:
            raise UserError(
                f"llama.cpp's {self.name} cannot compute this model's {key}: it has {what}; use --format transformers"
            )

    def metadata(self) -> dict[str, Any]:
        """By the names of `GGUFWriter`'s methods, without their `add_`."""
        c = self.config
        epsilons = (getattr(c, key) for key in ("rms_norm_eps", "norm_eps", "layer_norm_epsilon") if hasattr(c, key))
        return dict(
            block_count=c.num_hidden_layers,
            embedding_length=c.hidden_size,
            context_length=getattr(c, "max_position_embeddings", _ANY_LENGTH),
            layer_norm_rms_eps=next(epsilons),
        )

    def tensors(self) -> Named:
        for key, weight in self._named():
            block, part = re.findall(r"^(blk\.\d+\.)?(.*)", key)[0]
            for name, tensor in self.arrange(part, weight):
                yield block + name, tensor
            if part == "ssm_conv1d.weight" and self.needs_zero_bias:
                yield f"{block}ssm_conv1d.bias", torch.zeros(len(weight))

    def arrange(self, part: str, weight: Tensor) -> Named:
        """The tensors that a weight becomes."""
        if part in ("ssm_conv1d.weight", "shortconv.conv.weight"):
            weight = weight.squeeze(1)
        yield part, -weight.exp() if part == "ssm_a" else weight

    def _named(self) -> Named:
        """The weights under GGUF's names. Those that transformers stores expert by expert are stacked."""
        kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == self.name)
        known = gguf.get_tensor_name_map(kind, self.config.num_hidden_layers)
        experts: dict[str, dict[int, Tensor]] = {}

        def name_of(key: str) -> str:
            for pattern, part in self.renames.items():
                if found := re.search(rf"layers\.(\d+)\.{pattern}$", key):
                    return f"blk.{found[1]}.{found.expand(part)}"
            name = known.get_name(key.replace(".dt_bias", ".dt_proj.bias"), try_suffixes=(".weight", ".bias"))
            self.require(name is not None, key, "no such weight")
            return str(name)

        for key, weight in self.weights.items():
            if expert := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", key):
                experts.setdefault(expert[1] + expert[3], {})[int(expert[2])] = weight
            else:
                yield name_of(key), weight
        for key, each in experts.items():
            yield name_of(key), torch.stack([each[index] for index in sorted(each)])


class _WithAttention(Architecture):
    rotates_neighbours: ClassVar[bool] = False  # RoPE pairs channel 2i with 2i + 1, and not i with i + width / 2

    def __init__(self, config: Any, weights: Mapping[str, Tensor]) -> None:
        super().__init__(config, weights)
        self.head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        rope = import_rope({"rope_parameters": getattr(config, "rope_parameters", None)})
        self.theta, self.scaling = rope["rope_theta"], rope["rope_scaling"]
        self.rotated = int(self.head_dim * rope.get("partial_rotary_factor", 1))

    def metadata(self) -> dict[str, Any]:
        c = self.config
        heads = dict(head_count=c.num_attention_heads, head_count_kv=c.num_key_value_heads)
        heads |= dict(key_length=self.head_dim, value_length=self.head_dim)
        rope = dict(rope_freq_base=self.theta, rope_dimension_count=self.rotated, **self.rope_scaling())
        return super().metadata() | heads | rope | dict(feed_forward_length=getattr(c, "intermediate_size", 0))

    def rope_scaling(self) -> dict[str, Any]:
        if (scaling := self.scaling) is None:
            return {}
        original = scaling.original_max_position_embeddings or self.config.max_position_embeddings
        is_usual_yarn = scaling.to_json() | {"original_max_position_embeddings": original} == (
            RopeScaling("yarn", scaling.factor, original).to_json()
        )
        self.require(scaling.rope_type == "linear" or is_usual_yarn, "rope_scaling", "linear, and yarn's defaults")
        kind = gguf.RopeScalingType(scaling.rope_type)
        return dict(rope_scaling_type=kind, rope_scaling_factor=scaling.factor, rope_scaling_orig_ctx_len=original)

    def key_heads(self, layers: list[str]) -> list[int]:
        """llama.cpp takes a layer without key heads for a recurrent one."""
        self.require_both_kinds(layers)
        return [self.config.num_key_value_heads if kind in _ATTENTION else 0 for kind in layers]

    def require_both_kinds(self, layers: list[str]) -> None:
        kinds = {kind in _ATTENTION for kind in layers if kind not in ("mlp", "moe")}
        self.require(len(kinds) == 2, "layers", "both attention and recurrent layers")

    def arrange(self, part: str, weight: Tensor) -> Named:
        if self.rotates_neighbours and part.startswith(("attn_q.", "attn_k.")):
            order = torch.arange(self.head_dim)
            order[: self.rotated] = torch.arange(self.rotated).view(2, -1).T.flatten()
            weight = weight.unflatten(0, (-1, self.head_dim))[:, order].flatten(0, 1)
        yield from super().arrange(part, weight)


class _WithMamba2(Architecture):
    # The config's keys for the number of heads, their width, the groups, the state, the convolution and its bias.
    mamba_keys = ("mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state", "mamba_d_conv", "mamba_conv_bias")

    def __init__(self, config: Any, weights: Mapping[str, Tensor]) -> None:
        super().__init__(config, weights)
        heads, width, self.groups, self.state, self.taps, has_bias = (getattr(config, key) for key in self.mamba_keys)
        self.mamba_heads, self.inner, self.needs_zero_bias = heads, heads * width, not has_bias
        limit = getattr(config, "time_step_limit", None) or (0, math.inf)
        self.require(tuple(limit) == (0, math.inf), "time_step_limit", "no limit")

    def metadata(self) -> dict[str, Any]:
        sizes = dict(ssm_inner_size=self.inner, ssm_time_step_rank=self.mamba_heads, ssm_group_count=self.groups)
        return super().metadata() | sizes | dict(ssm_state_size=self.state, ssm_conv_kernel=self.taps)

    def arrange(self, part: str, weight: Tensor) -> Named:
        if part in ("ssm_a", "ssm_d"):
            weight = weight[:, None]
        elif part == "ssm_norm.weight":
            weight = weight.view(self.groups, -1)
        yield from super().arrange(part, weight)


class Mamba(Architecture):
    name = "mamba"
    fixed: ClassVar = {"use_bias": False, "expand": 2}

    def __init__(self, config: Any, weights: Mapping[str, Tensor]) -> None:
        super().__init__(config, weights)
        self.needs_zero_bias = not config.use_conv_bias

    def metadata(self) -> dict[str, Any]:
        c = self.config
        sizes = dict(ssm_inner_size=2 * c.hidden_size, ssm_time_step_rank=c.time_step_rank)
        sizes |= dict(ssm_state_size=c.state_size, ssm_conv_kernel=c.conv_kernel)
        return super().metadata() | sizes | dict(feed_forward_length=0, head_count=0)


class Mamba2(_WithMamba2):
    name = "mamba2"
    fixed: ClassVar = {"use_bias": False, "expand": 2, "delta_ratio": 1}
    mamba_keys = ("num_heads", "head_dim", "n_groups", "state_size", "conv_kernel", "use_conv_bias")

    def metadata(self) -> dict[str, Any]:
        """Some releases of llama.cpp read the number of heads from the key for attention's."""
        return super().metadata() | dict(feed_forward_length=0, head_count=self.mamba_heads, head_count_kv=0)


class Llama(_WithAttention):
    """Llama 3's scaling of RoPE is stored as a tensor that divides each frequency."""

    name = "llama"
    rotates_neighbours = True

    def rope_scaling(self) -> dict[str, Any]:
        return {} if self.scaling and self.scaling.rope_type == "llama3" else super().rope_scaling()

    def tensors(self) -> Named:
        yield from super().tensors()
        if self.scaling and self.scaling.rope_type == "llama3":
            frequencies = self.theta ** (-torch.arange(0, self.rotated, 2) / self.rotated)
            yield "rope_freqs.weight", frequencies / self.scaling.rescale(frequencies, self.theta)


class Qwen3(_WithAttention):
    name = "qwen3"
    fixed: ClassVar = {"attention_bias": False, "use_sliding_window": False}


class Lfm2(_WithAttention):
    name = "lfm2"
    fixed: ClassVar = {"conv_bias": False}

    def metadata(self) -> dict[str, Any]:
        c, width = self.config, len(self.weights["model.layers.0.feed_forward.w1.weight"])
        self.require(self.head_dim * c.num_attention_heads == c.hidden_size, "head_dim", "heads that fill the width")
        own = dict(head_count_kv=self.key_heads(c.layer_types), shortconv_l_cache=c.conv_L_cache)
        return super().metadata() | own | dict(feed_forward_length=width)


class Bamba(_WithMamba2, _WithAttention):
    name = "granitehybrid"
    fixed: ClassVar = {"mamba_proj_bias": False, "mamba_expand": 2}
    rotates_neighbours = True

    def metadata(self) -> dict[str, Any]:
        # This architecture uses RoPE if that last key is true.
        layers = self.key_heads(self.config.layers_block_type)
        return super().metadata() | dict(head_count_kv=layers, rope_scaling_finetuned=True)


class Granite(Bamba):
    """Its MLP becomes the shared expert if there are others."""

    renames: ClassVar = {
        r"shared_mlp\.input_linear\.weight": "ffn_gate_up.weight",
        r"shared_mlp\.output_linear\.weight": "ffn_down.weight",
        r"block_sparse_moe\.input_linear\.weight": "ffn_gate_up_exps.weight",
    }

    def metadata(self) -> dict[str, Any]:
        c = self.config
        own = dict(embedding_scale=c.embedding_multiplier, residual_scale=c.residual_multiplier)
        own |= dict(attention_scale=c.attention_multiplier, logit_scale=c.logits_scaling)
        own |= dict(rope_scaling_finetuned=c.position_embedding_type == "rope")
        if not c.num_local_experts:
            return super().metadata() | own | dict(feed_forward_length=c.shared_intermediate_size)
        own |= dict(expert_count=c.num_local_experts, expert_used_count=c.num_experts_per_tok)
        return super().metadata() | own | dict(expert_shared_feed_forward_length=c.shared_intermediate_size)

    def arrange(self, part: str, weight: Tensor) -> Named:
        if self.config.num_local_experts and part in ("ffn_gate_up.weight", "ffn_down.weight"):
            part = part.replace(".", "_shexp.")
        if "gate_up" in part:
            yield from zip((part.replace("gate_up", half) for half in ("gate", "up")), weight.chunk(2, -2), strict=True)
        else:
            yield from super().arrange(part, weight)


class FalconH1(_WithMamba2, _WithAttention):
    """llama.cpp has none of its multipliers, so each is folded into the matrix that it follows or precedes."""

    name = "falcon-h1"
    fixed: ClassVar = dict.fromkeys(("attention_bias", "mamba_proj_bias", "projectors_bias", "mlp_bias"), False)
    renames: ClassVar = {r"pre_ff_layernorm\.weight": "ffn_norm"}

    def metadata(self) -> dict[str, Any]:
        c = self.config
        self.require(not (c.mamba_rms_norm and c.mamba_norm_before_gate), "mamba_norm_before_gate", "only False")
        return super().metadata()

    def tensors(self) -> Named:
        yield from super().tensors()
        c = self.config
        if "lm_head.weight" not in self.weights and c.lm_head_multiplier != c.embedding_multiplier:
            yield "output.weight", self.weights["model.embed_tokens.weight"] * c.lm_head_multiplier

    def arrange(self, part: str, weight: Tensor) -> Named:
        c, shared = self.config, self.groups * self.state
        outputs = torch.tensor([self.inner, self.inner, shared, shared, self.mamba_heads])  # z, x, B, C and Δ
        factors = {
            "token_embd": c.embedding_multiplier,
            "output": c.lm_head_multiplier,
            "attn_q": c.attention_in_multiplier,
            "attn_k": c.attention_in_multiplier * c.key_multiplier,
            "attn_v": c.attention_in_multiplier,
            "attn_output": c.attention_out_multiplier,
            "ssm_in": c.ssm_in_multiplier * torch.tensor(c.ssm_multipliers).repeat_interleave(outputs)[:, None],
            "ssm_out": c.ssm_out_multiplier,
            "ffn_gate": c.mlp_multipliers[0],
            "ffn_down": c.mlp_multipliers[1],
        }
        yield from super().arrange(part, weight * factors.get(part.removesuffix(".weight"), 1))


class NemotronH(_WithMamba2, _WithAttention):
    """A layer is a Mamba-2, attention without positions, or an MLP. llama.cpp tells which by the sizes that are 0."""

    name = "nemotron_h"
    fixed: ClassVar = dict(use_bias=False, n_group=1)
    mamba_keys = ("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel", "use_conv_bias")
    renames: ClassVar = {
        r"mixer\.gate\.e_score_correction_bias": "exp_probs_b.bias",
        r"mixer\.experts\.(up|down)_proj\.weight": r"ffn_\2_exps.weight",  # the first group is the layer's number
    }

    def __init__(self, config: Any, weights: Mapping[str, Tensor]) -> None:
        if "moe" in config.layers_block_type:
            self.name = "nemotron_h_moe"
        super().__init__(config, weights)

    def metadata(self) -> dict[str, Any]:
        c, layers = self.config, self.config.layers_block_type
        self.require(not {"mlp", "moe"} <= {*layers}, "layers_block_type", "MLPs or experts, but not both")
        widths = {"mlp": c.intermediate_size, "moe": c.moe_intermediate_size}
        own = dict(head_count_kv=self.key_heads(layers), feed_forward_length=[widths.get(kind, 0) for kind in layers])
        own = super().metadata() | own | dict(layer_norm_eps=c.layer_norm_epsilon)
        if "moe" not in layers:
            return own
        self.require(not c.mlp_bias, "mlp_bias", "no biases in experts")
        own |= dict(expert_count=c.n_routed_experts, expert_used_count=c.num_experts_per_tok)
        own |= dict(expert_weights_norm=c.norm_topk_prob, expert_weights_scale=c.routed_scaling_factor)
        own |= dict(expert_shared_feed_forward_length=c.moe_shared_expert_intermediate_size)
        return own | dict(expert_feed_forward_length=c.moe_intermediate_size)


class _WithDeltaRule(_WithAttention):
    # llama.cpp also uses that epsilon to scale queries and keys to length 1, where the model has 1e-6.
    fixed: ClassVar = {"attention_bias": False, "norm_topk_prob": True, "rms_norm_eps": 1e-6}

    def metadata(self) -> dict[str, Any]:
        c, layers = self.config, self.config.layer_types
        self.require_both_kinds(layers)
        period = layers.index("full_attention") + 1
        is_regular = all((kind == "full_attention") == (at % period == 0) for at, kind in enumerate(layers, 1))
        self.require(is_regular, "layer_types", "attention in every nth layer only")
        self.require(c.linear_key_head_dim == c.linear_value_head_dim, "linear_value_head_dim", "that of the keys")
        own = dict(full_attention_interval=period, ssm_conv_kernel=c.linear_conv_kernel_dim)
        own |= dict(ssm_state_size=c.linear_key_head_dim, ssm_group_count=c.linear_num_key_heads)
        own |= dict(ssm_time_step_rank=c.linear_num_value_heads)
        own |= dict(ssm_inner_size=c.linear_num_value_heads * c.linear_value_head_dim)
        if hasattr(c, "num_experts"):
            has_experts = sum(key.endswith(".mlp.gate.weight") for key in self.weights) == len(layers)
            self.require(has_experts, "mlp_only_layers or decoder_sparse_step", "experts in every layer")
            own |= dict(expert_count=c.num_experts, expert_used_count=c.num_experts_per_tok)
            own |= dict(expert_feed_forward_length=c.moe_intermediate_size)
            own |= dict(expert_shared_feed_forward_length=c.shared_expert_intermediate_size)
        return super().metadata() | own

    def arrange(self, part: str, weight: Tensor) -> Named:
        if part.endswith("norm.weight") and part != "ssm_norm.weight":  # these are stored less one
            weight = weight + 1
        yield from super().arrange(part, weight.flatten() if part == "ffn_gate_inp_shexp.weight" else weight)


class Qwen3Next(_WithDeltaRule):
    name = "qwen3next"
    renames: ClassVar = {r"linear_attn\.in_proj_qkvz\.weight": "qkvz"}

    def arrange(self, part: str, weight: Tensor) -> Named:
        if part != "qkvz":
            yield from super().arrange(part, weight)
            return
        # The rows are q, k, v and z for one key head after another. llama.cpp wants all of q, then all of k, and so on.
        c = self.config
        values = c.linear_num_value_heads // c.linear_num_key_heads * c.linear_value_head_dim
        by_head = weight.unflatten(0, (c.linear_num_key_heads, -1))
        *qkv, z = (x.flatten(0, 1) for x in by_head.split([c.linear_key_head_dim] * 2 + [values] * 2, 1))
        yield from (("attn_qkv.weight", torch.cat(qkv)), ("attn_gate.weight", z))


class Qwen35(_WithDeltaRule):
    name = "qwen35"

    def metadata(self) -> dict[str, Any]:
        """The pairs of RoPE are shared out over an image's three axes. In text all three have the same position."""
        pairs = self.rotated // 2
        sections = [len(range(axis, pairs, 3)) for axis in range(3)]
        return super().metadata() | dict(rope_dimension_sections=[*sections, 0])

    def arrange(self, part: str, weight: Tensor) -> Named:
        """Here neighbouring value heads share a key head. In llama.cpp, value head i has key head i mod their count."""
        c = self.config
        heads = torch.arange(c.linear_num_value_heads).view(c.linear_num_key_heads, -1).T.flatten()
        channels = torch.arange(len(heads) * c.linear_value_head_dim).view(len(heads), -1)[heads].flatten()
        match part.removesuffix(".weight"):
            case "ssm_a" | "ssm_dt.bias" | "ssm_alpha" | "ssm_beta":
                weight = weight[heads]
            case "attn_qkv" | "ssm_conv1d" | "attn_gate":  # the values' channels come last
                others, values = weight.tensor_split([len(weight) - len(channels)])
                weight = torch.cat((others, values[channels]))
            case "ssm_out":
                weight = weight[:, channels]
        yield from super().arrange(part, weight)


class Qwen35Moe(Qwen35):
    name = "qwen35moe"


ARCHITECTURES: dict[str, type[Architecture]] = {  # by transformers' model type
    "mamba": Mamba,
    "mamba2": Mamba2,
    "llama": Llama,
    "bamba": Bamba,
    "granitemoehybrid": Granite,
    "qwen3": Qwen3,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_next": Qwen3Next,
    "lfm2": Lfm2,
    "falcon_h1": FalconH1,
    "nemotron_h": NemotronH,
}


def architecture_of(model: LanguageModel) -> Architecture:
    from transformers import AutoConfig

    config = json.loads(json.dumps(model.export_config()))  # as transformers would read it, with lists for tuples
    if (kind := config.pop("model_type", None)) not in ARCHITECTURES or not is_built_in(model):
        layers = ", ".join(dict.fromkeys(getattr(model.config, "layers", ())))
        what = f"{model.family} of {layers}" if layers else kind if kind == "mamba_layer_norm" else model.family
        remedy = "transformers" if model.causal else "longzoo"
        raise UserError(f"llama.cpp has no architecture that computes this {what}; use --format {remedy}")
    weights = model.exported({name: weight.detach().cpu() for name, weight in named_weights(model)})
    return ARCHITECTURES[kind](AutoConfig.for_model(kind, **config), weights)
