"""MEGABYTE's sizes, and how the folders of shjwudp/megabyte map to them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..config import build_config
from ..errors import ModelError
from ..folder import Shapes


@dataclass(frozen=True)
class MegabyteConfig:
    """The names and defaults are those of shjwudp/megabyte, which has a class for each variant."""

    variant: Literal["alibi", "paper"] = "alibi"  # "paper" learns its positions
    V: int = 512  # ids: the 256 bytes, then reserved ones
    P: int = 8  # bytes per patch
    D_G: int = 128  # global width per byte: the global stack is P × D_G wide
    D_L: int = 256  # local width
    T_MAX: int | None = 2048  # rows of the paper variant's position table
    g_nlayers: int = 12
    g_nheads: int = 16
    l_nlayers: int = 6
    l_nheads: int = 4
    initializer_range: float = 0.02
    pad_id: int = 257
    eos_token_id: int = 258

    def __post_init__(self) -> None:
        for name in ("P", "D_G", "D_L", "g_nlayers", "g_nheads", "l_nlayers", "l_nheads"):
            if getattr(self, name) < 1:
                raise ModelError(f"{name} must be positive, not {getattr(self, name)}")
        if self.g_nheads > self.P * self.D_G or self.l_nheads > self.D_L:
            raise ModelError("a stack has more heads than channels: g_nheads is over P × D_G, or l_nheads over D_L")
        if self.pad_id == self.eos_token_id or not all(256 <= i < self.V for i in (self.pad_id, self.eos_token_id)):
            raise ModelError(f"pad_id and eos_token_id must differ, and lie from 256 to V − 1 = {self.V - 1}")
        if self.variant == "paper" and (self.T_MAX or 0) < self.P:
            raise ModelError(f"the paper variant needs a position table: T_MAX must be at least P, not {self.T_MAX}")
        if not self.initializer_range >= 0:
            raise ModelError(f"initializer_range must not be negative, but is {self.initializer_range}")


def _small(patch: int, widths: tuple[int, int], layers: tuple[int, int], heads: tuple[int, int]) -> MegabyteConfig:
    """Adafactor's steps are a share of the weights, so narrow models learn slowly from the usual 0.02."""
    spread = round((patch * widths[0]) ** -0.5, 2)
    return MegabyteConfig("alibi", 264, patch, *widths, 2048, layers[0], heads[0], layers[1], heads[1], spread)


PRESETS = {
    "megabyte-tiny": _small(4, widths=(24, 48), layers=(2, 2), heads=(4, 2)),
    "megabyte-2m": _small(4, widths=(48, 96), layers=(4, 2), heads=(6, 3)),
    "megabyte-10m": _small(8, widths=(48, 128), layers=(6, 3), heads=(6, 4)),
    "megabyte-130m": MegabyteConfig(D_G=96, D_L=512, T_MAX=None, g_nheads=12, l_nheads=8),  # 88.6 M, despite the name
    "megabyte-benchmark": MegabyteConfig(),
    "megabyte-benchmark-paper": MegabyteConfig("paper"),
}


_ORIGINAL_NAMES = {
    r"^inner_model\.": "",
    r"^(to_embed|g_embedder)\.": "embedding.",
    r"^g_pos_embedder\.": "position_embedding.",
    r"^l_embedder\.": "local_embedding.",
    r"^to_l_embed\.": "embedding_to_local.",
    r"^gl_linear\.1\.": "global_to_local.",
    r"^to_logits\.": "head.",
    r"^g_transformer\.": "global_stack.",
    r"^l_transformer\.": "local_stack.",
    r"(layers\.\d+)\.0\.norm\.": r"\1.attention_norm.",
    r"(layers\.\d+)\.0\.to_": r"\1.to_",
    r"(layers\.\d+)\.1\.0\.": r"\1.mlp_norm.",
    r"(layers\.\d+)\.1\.1\.": r"\1.up.",
    r"(layers\.\d+)\.1\.4\.": r"\1.down.",
}


def import_name(key: str) -> str:
    for pattern, name in _ORIGINAL_NAMES.items():
        key = re.sub(pattern, name, key)
    return key


def import_config(raw: Mapping[str, Any], shapes: Shapes) -> MegabyteConfig:
    values = dict(raw)
    if "eos_id" in values:
        values["eos_token_id"] = values.pop("eos_id")
    # The original's files do not name their variant, and its loader builds other heads than its config says.
    original = {key.removeprefix("inner_model."): shape for key, shape in shapes.items()}
    if "g_pos_embedder.weight" in original:
        values.setdefault("variant", "paper")
    for stack in "gl":
        q, kv = (original.get(f"{stack}_transformer.layers.0.0.to_{name}.weight") for name in ("q", "kv"))
        if q and kv and kv[0]:
            values[f"{stack}_nheads"] = 2 * q[0] // kv[0]
    return build_config(MegabyteConfig, values, frozenset({"bos_token_id", "pad_token_id"}))
