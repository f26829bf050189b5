"""Rotary positions (Su et al. 2021) and the ways of scaling them to a longer context."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.pointwise import rotate_halves, runs_natively
from ..errors import ModelError

_SCALING_KEYS = {
    "linear": (),
    "yarn": ("original_max_position_embeddings", "beta_slow", "beta_fast", "truncate", "attention_factor"),
    "llama3": ("original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
}


class Rotation(NamedTuple):
    """Rotates pairs of channels: x·cos + partner(x)·sin, where `sin` is negated for the first of each pair."""

    cos: Tensor  # (..., 1, length, rotated channels); the 1 broadcasts over the heads
    sin: Tensor
    adjacent: bool  # as in `Rope`

    def apply(self, x: Tensor) -> Tensor:
        """`x` is (batch, heads, length, head_dim). If it is shorter than the tables, it takes their last positions.

        The arithmetic is in float32 or wider.
        """
        cos, sin = self.cos, self.sin
        if skipped := cos.shape[-2] - x.shape[-2]:
            cos, sin = cos[..., skipped:, :], sin[..., skipped:, :]
        if not self.adjacent and runs_natively(x, cos, sin) and x.dim() == 4:
            half = cos.shape[-1] // 2
            return rotate_halves(x, cos[..., 0, :, half:], sin[..., 0, :, half:])
        if unrotated := x.shape[-1] - cos.shape[-1]:
            x, rest = x.split([cos.shape[-1], unrotated], -1)
            return torch.cat((self.apply(x), rest), -1)
        if self.adjacent:
            first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
            partner = torch.stack((second, first), -1).flatten(-2)
        else:
            partner = x.roll(x.shape[-1] // 2, -1)
        return torch.addcmul(x * cos, partner, sin).to(x.dtype)

    def cos_sin(self) -> tuple[Tensor, Tensor]:
        """The cosine and sine of each pair's angle, (..., 1, length, rotated channels / 2)."""
        second = slice(1, None, 2) if self.adjacent else slice(self.cos.shape[-1] // 2, None)
        return self.cos[..., second].contiguous(), self.sin[..., second].contiguous()


@dataclass(frozen=True)
class RopeScaling:
    """Linear interpolation, YaRN (Peng et al. 2023) or Llama 3's scheme, with the keys that transformers uses."""

    rope_type: str
    factor: float
    original_max_position_embeddings: int | None = None  # yarn, llama3: the context length before scaling
    low_freq_factor: float = 1.0  # llama3: pairs with fewer periods than this in the original context are interpolated
    high_freq_factor: float = 4.0  # llama3: pairs with more periods keep their frequency
    beta_slow: float = 1.0  # yarn: the same two limits
    beta_fast: float = 32.0
    truncate: bool = True  # yarn: round the limits outwards to whole pairs
    attention_factor: float | None = None  # yarn: multiplies queries and keys; by default 1 + ln(factor) / 10

    def __post_init__(self) -> None:
        if self.rope_type not in _SCALING_KEYS:
            raise ModelError(f"RoPE scaling {self.rope_type!r} is not supported; use linear, yarn or llama3")
        if not self.factor >= 1:
            raise ModelError(f"the RoPE scaling factor must be at least 1, not {self.factor}")
        if self.original_max_position_embeddings is not None and self.original_max_position_embeddings < 1:
            raise ModelError("original_max_position_embeddings must be positive")
        if self.attention_factor is not None and not self.attention_factor > 0:
            raise ModelError(f"attention_factor must be positive, not {self.attention_factor}")
        if not (0 < self.low_freq_factor < self.high_freq_factor and 0 < self.beta_slow <= self.beta_fast):
            raise ModelError("RoPE scaling needs 0 < low_freq_factor < high_freq_factor and 0 < beta_slow <= beta_fast")

    def to_json(self) -> dict[str, Any]:
        """Only the keys that this type reads, since transformers complains of others."""
        keys = ("rope_type", "factor", *_SCALING_KEYS[self.rope_type])
        return {key: getattr(self, key) for key in keys if getattr(self, key) is not None}

    @property
    def gain(self) -> float:
        if self.rope_type != "yarn":
            return 1.0
        return 1 + 0.1 * math.log(self.factor) if self.attention_factor is None else self.attention_factor

    def rescale(self, frequencies: Tensor, base: float) -> Tensor:
        """Each pair's frequency after scaling.

        Slow pairs are divided by `factor`. YaRN and Llama 3 leave fast pairs alone, and blend the two in between.
        """
        interpolated = frequencies / self.factor
        if self.rope_type == "linear":
            return interpolated
        assert self.original_max_position_embeddings is not None  # Rope has checked it
        periods = self.original_max_position_embeddings / (2 * math.pi)  # in that context, at a frequency of 1
        if self.rope_type == "llama3":
            ramp = (self.high_freq_factor - periods * frequencies) / (self.high_freq_factor - self.low_freq_factor)
        else:
            pairs = len(frequencies)
            first, last = (pairs * math.log(periods / beta, base) for beta in (self.beta_fast, self.beta_slow))
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, 2 * pairs - 1)
            index = torch.arange(pairs, dtype=frequencies.dtype, device=frequencies.device)
            ramp = (index - first) / (last - first or 1e-3)
        return frequencies.lerp(interpolated, ramp.clamp(0, 1))


@dataclass(frozen=True)
class Rope:
    theta: float = 10_000.0
    scaling: RopeScaling | None = None
    adjacent: bool = False  # pair i is channels (2i, 2i + 1), instead of (i, i + width / 2)
    precise: bool = False  # angles in float64, for positions in the millions. Published models were trained in float32
    fraction: float = 1.0  # the share of a head's channels that rotate, counted from the first

    def __post_init__(self) -> None:
        if not self.theta > 0:
            raise ModelError(f"rope_theta must be positive, not {self.theta}")
        if self.scaling is None or self.scaling.rope_type == "linear":
            return
        if self.scaling.original_max_position_embeddings is None:
            raise ModelError(f"{self.scaling.rope_type} scaling needs original_max_position_embeddings")
        if self.scaling.rope_type == "yarn" and self.theta <= 1:
            raise ModelError(f"yarn scaling needs a rope_theta above 1, not {self.theta}")

    def width(self, head_dim: int) -> int:
        return int(head_dim * self.fraction)

    def at(self, positions: Tensor, head_dim: int) -> Rotation:
        """The rotation for `positions`, (length,) or (batch, length)."""
        dtype, width = torch.float64 if self.precise else torch.float32, self.width(head_dim)
        frequencies = 1.0 / self.theta ** (torch.arange(0, width, 2, dtype=dtype, device=positions.device) / width)
        if self.scaling is not None:
            frequencies = self.scaling.rescale(frequencies, self.theta)
        angles = positions[..., None, :, None] * frequencies
        cos, sin = angles.cos().float(), angles.sin().float()
        if self.scaling is not None:
            cos, sin = cos * self.scaling.gain, sin * self.scaling.gain
        axis = -1 if self.adjacent else -2
        cos, sin = (torch.stack(pair, axis).flatten(-2) for pair in ((cos, cos), (-sin, sin)))
        return Rotation(cos, sin, self.adjacent)
