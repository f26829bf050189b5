"""The models. Each is sized to about 2.4 MFLOPs per training byte, so equal FLOPs also mean about equal bytes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ....models.loading import plan_model
from ....models.plan import ModelPlan

WINDOW = 256  # bytes per training row


@dataclass(frozen=True)
class Contender:
    label: str
    preset: str
    sizes: Mapping[str, Any]  # overrides of the preset's config
    script: str
    flags: Mapping[str, Any]  # make the script train a plain language model with AdamW, each row from a fresh state
    config_flag: str = "model"

    def plan(self) -> ModelPlan:
        return plan_model(self.preset, **self.sizes)


_BYTES = {"vocab_size": 257, "bos_token_id": None, "eos_token_id": 256, "pad_token_id": None}
_UNPADDED = {**_BYTES, "pad_vocab_size_multiple": 1}
_SSD = {"hidden_size": 128, "num_heads": 8, "head_dim": 32, "state_size": 32}
_RETRIEVAL = {"num_attention_heads": 3, "num_kv_heads": 1, "retrieval_dim": 32, "chunk_size": 32, "chunk_topk": 4}
_FRESH_STATE = {"tokenizer": "bytes", "initial_state": "zero", "eval_windows": 1, "sample_tokens": 0}


def _stack(*layers: str, width: int = 96, mlp: int = 192) -> dict[str, Any]:
    return {"layers": layers, "n_layer": 3, "d_model": width, "mlp_width": mlp}


CONTENDERS = {
    "mamba": Contender(
        "Mamba", "mamba-130m", {**_UNPADDED, "d_model": 128, "n_layer": 3}, "mamba_infinite", _FRESH_STATE
    ),
    "mamba2": Contender(
        "Mamba-2", "mamba2-130m", {**_UNPADDED, **_SSD, "num_hidden_layers": 3}, "mamba_infinite", _FRESH_STATE
    ),
    "mamba3": Contender("Mamba-3", "hybrid-tiny", _stack("mamba3", width=128, mlp=0), "lm", _FRESH_STATE),
    "gated_delta": Contender("Gated DeltaNet", "hybrid-tiny", _stack("gated_delta", mlp=224), "lm", _FRESH_STATE),
    "hybrid": Contender("Mamba-2 with a window", "hybrid-tiny", _stack("mamba2", "window"), "lm", _FRESH_STATE),
    "ramba": Contender(
        "RAMba",
        "ramba-370m",
        {**_BYTES, **_SSD, **_RETRIEVAL, "hidden_size": 96, "num_heads": 6, "segment_size": -1, "encoder_layers": 0}
        | {"num_lower_layers": 2, "num_upper_layers": 2, "num_mamba_per_gca": 2},
        "ramba_passkey",
        {"task": "lm"},
        config_flag="config_path",
    ),
    "llama": Contender(
        "Llama",
        "llama-tiny",
        {"hidden_size": 96, "intermediate_size": 224, "num_hidden_layers": 3, "num_attention_heads": 3},
        "amber",
        {},
    ),
    "megabyte": Contender(
        "MEGABYTE",
        "megabyte-2m",
        {"D_G": 44, "D_L": 96, "g_nlayers": 2, "g_nheads": 4, "l_nlayers": 2, "l_nheads": 3},
        "megabyte",
        {"optimizer": "adamw"},
    ),
    "d3pm": Contender(
        "D3PM",
        "d3pm-demo",
        {"dim": 80, "n_layers": 3, "n_heads": 2, "seq_length": WINDOW},
        "d3pm",
        {"sample_every": 0},
    ),
}
