"""The configs of `ramba` and `mamba_nsa`, under the original's keys. The defaults are those of the 370M models."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..config import require_multiple, require_positive
from ..errors import ModelError
from ..mamba2 import Mamba2Config


@dataclass(frozen=True, kw_only=True)
class CommonConfig:
    vocab_size: int = 50280
    hidden_size: int = 1024
    tie_word_embeddings: bool = True
    initializer_range: float = 0.02
    bos_token_id: int | None = 0
    eos_token_id: int | tuple[int, ...] | None = 0
    pad_token_id: int | None = 0

    # Mamba-2 blocks
    num_heads: int = 32
    head_dim: int = 64
    expand: int = 2
    state_size: int = 128
    n_groups: int = 1
    conv_kernel: int = 4
    mamba_chunk_size: int = 256  # the original's SSD block; results do not depend on it
    layer_norm_epsilon: float = 1e-5
    use_bias: bool = False
    use_conv_bias: bool = True
    residual_in_fp32: bool = True
    rescale_prenorm_residual: bool = False
    time_step_min: float = 0.001
    time_step_max: float = 0.1
    time_step_floor: float = 1e-4
    time_step_limit: tuple[float, float] = (0.0, math.inf)
    segment_size: int = -1  # memory reset: in training, the blocks see pieces of this many tokens; −1 is off

    # Attention
    num_attention_heads: int = 16
    num_kv_heads: int = 1
    chunk_size: int = 64
    chunk_topk: int = 8
    sliding_window: int = 512

    # Inference, which changes no result
    inference_segment: int = field(default=16384, compare=False)  # longer calls run in such slices; −1 never slices
    offloading_to_cpu: bool = field(default=False, compare=False)  # keep the chunks' keys and values in host memory
    offload_dir: str | None = field(default=None, compare=False)  # or in a temporary file in this folder; never saved

    def __post_init__(self) -> None:
        require_positive(self, "num_attention_heads", "num_kv_heads", "chunk_size", "chunk_topk", "mamba_chunk_size")
        require_positive(self, "vocab_size", "hidden_size", "sliding_window")
        require_positive(self, "layer_norm_epsilon", or_zero=True)
        require_multiple(self, "hidden_size", "num_attention_heads")
        require_multiple(self, "num_attention_heads", "num_kv_heads")
        for name in ("segment_size", "inference_segment"):
            if getattr(self, name) < -1:
                raise ModelError(f"{name} must be positive, or −1 for off, not {getattr(self, name)}")
        self.mamba2  # noqa: B018 - checks the blocks' own fields

    @staticmethod
    def sized(key: str, size: int, c: Any) -> dict[str, Any]:
        return Mamba2Config.sized(key, size, c)

    @property
    def mamba_blocks(self) -> int:
        raise NotImplementedError

    @property
    def attention_head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @cached_property
    def mamba2(self) -> Mamba2Config:
        """The same model with its Mamba-2 blocks alone."""
        values = {name: getattr(self, name) for name in MAMBA2_KEYS}
        return Mamba2Config(**values, chunk_size=self.mamba_chunk_size, num_hidden_layers=self.mamba_blocks)


# Those that mean the same in both configs
MAMBA2_KEYS = CommonConfig.__dataclass_fields__.keys() & Mamba2Config.__dataclass_fields__.keys() - {"chunk_size"}


@dataclass(frozen=True, kw_only=True)
class RambaConfig(CommonConfig):
    num_lower_layers: int = 24  # Mamba blocks below the chunk encoder
    num_upper_layers: int = 24
    num_upper_groups: int = 1  # rounds of selection
    num_mamba_per_gca: int = 8  # Mamba blocks after each HSA layer
    retrieval_dim: int = 1024
    encoder_layers: int = 1
    num_key_value_heads: int | None = None  # the encoder's; by default num_attention_heads

    enable_softmax1: bool = False  # add 1 to the denominator inside a chunk, so that a head can take nothing from it
    enable_softmax: bool = False  # weigh the selected chunks by softmax instead of stick-breaking
    enable_pos_decay: bool = False  # with enable_softmax: a learned bias for each step back among the selected
    enable_gumbel_noise: bool = False  # in training, perturb which chunks are selected but not their weights
    singlehead_retrieval: bool = False  # one selection for all KV heads
    enable_lmk_norm: bool = False  # normalise retrieval queries and landmarks
    enable_qk_norm: bool = False  # normalise HSA's queries and keys
    enc_prenorm: bool = False  # normalise the encoder's input
    enable_enc_cls: bool = True  # with an encoder: the landmark comes from a CLS vector, not from the chunk's mean
    mask_slide_window: bool = False  # use only chunks that start at least sliding_window tokens back
    flash_inference: bool = False  # approximate: with last_only, only the last token uses HSA

    def __post_init__(self) -> None:
        require_positive(self, "num_upper_layers", "num_upper_groups", "num_mamba_per_gca", "retrieval_dim")
        require_positive(self, "num_lower_layers", "encoder_layers", or_zero=True)
        super().__post_init__()
        if self.num_upper_layers % (self.num_upper_groups * self.num_mamba_per_gca):
            raise ModelError(
                f"num_upper_layers ({self.num_upper_layers}) must be a multiple of num_upper_groups × "
                f"num_mamba_per_gca ({self.num_upper_groups} × {self.num_mamba_per_gca})"
            )
        if not self.singlehead_retrieval:
            require_multiple(self, "retrieval_dim", "num_kv_heads")
        if self.encoder_layers:
            require_positive(self, "num_key_value_heads")
            require_multiple(self, "num_attention_heads", "num_key_value_heads")
        if self.mask_slide_window and self.sliding_window < self.chunk_size:
            raise ModelError(
                f"with mask_slide_window, sliding_window ({self.sliding_window}) must be at least chunk_size "
                f"({self.chunk_size}), or tokens would see the future"
            )

    @staticmethod
    def sized(key: str, size: int, c: Any) -> dict[str, Any]:
        """The upper part gets half of the blocks, rounded up. HSA layers come as often as before, if they still fit."""
        if key != "n_layer":
            return CommonConfig.sized(key, size, c)
        upper = size - size // 2
        groups = math.gcd(upper, c.num_upper_groups)
        spacing = {"num_upper_groups": groups, "num_mamba_per_gca": math.gcd(upper // groups, c.num_mamba_per_gca)}
        return {"num_upper_layers": upper, "num_lower_layers": size - upper, **spacing}

    @property
    def mamba_blocks(self) -> int:
        return self.num_lower_layers + self.num_upper_layers

    @property
    def has_cls(self) -> bool:
        return self.enable_enc_cls and self.encoder_layers > 0

    @property
    def encoder_kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def selection_heads(self) -> int:
        return 1 if self.singlehead_retrieval else self.num_kv_heads


@dataclass(frozen=True, kw_only=True)
class SwaHsaConfig(RambaConfig):
    """Lower and upper layers are sliding-window attention, with the encoder's heads. Mamba's keys do nothing."""

    num_lower_layers: int = 12
    num_upper_layers: int = 12
    num_mamba_per_gca: int = 1
    intermediate_size: int = 4096
    rotary_emb_base: float = 10_000.0
    reset_hsa_residual: bool = False  # add HSA's output to the stream, and not only to what its MLP reads

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "intermediate_size", "rotary_emb_base", "num_key_value_heads")
        if self.segment_size > 0:
            raise ModelError("segment_size resets Mamba blocks, and swa_hsa has none; set it to -1")

    @property
    def mamba_blocks(self) -> int:
        return 0

    @cached_property
    def mamba2(self) -> Mamba2Config:
        """For the initialisation that the models share."""
        width = self.hidden_size
        return Mamba2Config(
            width, num_heads=1, head_dim=2 * width, n_groups=1, initializer_range=self.initializer_range
        )


@dataclass(frozen=True, kw_only=True)
class MambaNSAConfig(CommonConfig):
    num_hidden_layers: int = 48  # Mamba blocks
    nsa_layers: tuple[int, ...] = ()  # the blocks, counted from 1, that an NSA layer precedes
    sw_layers: tuple[int, ...] = ()  # those that a sliding-window layer precedes
    rotary_emb_base: float = 10_000.0
    slc_only: bool = False  # NSA outputs its selected branch alone
    enable_rope: bool = False  # sliding-window layers use rotary positions instead of ALiBi

    @staticmethod
    def sized(key: str, size: int, c: Any) -> dict[str, Any]:
        """The attention layers keep their places, as shares of the depth."""
        if key != "n_layer":
            return CommonConfig.sized(key, size, c)

        def moved(places: tuple[int, ...]) -> list[int]:
            return sorted({math.ceil(place * size / max(1, c.num_hidden_layers)) for place in places})

        return {"num_hidden_layers": size, "nsa_layers": moved(c.nsa_layers), "sw_layers": moved(c.sw_layers)}

    def __post_init__(self) -> None:
        require_positive(self, "num_hidden_layers", "rotary_emb_base")
        super().__post_init__()
        for name in ("nsa_layers", "sw_layers"):
            if not all(1 <= number <= self.num_hidden_layers for number in getattr(self, name)):
                raise ModelError(
                    f"{name} must hold block numbers from 1 to num_hidden_layers ({self.num_hidden_layers}), "
                    f"not {list(getattr(self, name))}"
                )
        if self.nsa_layers and self.attention_head_dim % 2:
            raise ModelError(f"rotary positions need heads of even width, not {self.attention_head_dim}")

    @property
    def mamba_blocks(self) -> int:
        return self.num_hidden_layers
