"""A tiny byte-level model of every kind, with weights large enough for context to matter."""

import torch

from longzoo import load_model
from longzoo.utils.tokenizer import ByteTokenizer, own_tokenizer

_MAMBA2 = {"hidden_size": 32, "num_heads": 4, "head_dim": 16, "state_size": 8, "vocab_size": 257}
_HYBRID = _MAMBA2 | {"num_attention_heads": 2, "chunk_size": 8, "chunk_topk": 2, "sliding_window": 8}
_RAMBA = {"num_lower_layers": 1, "num_upper_layers": 1, "num_mamba_per_gca": 1, "retrieval_dim": 16}
_MIXED = {"d_model": 32, "mlp_width": 48, "mixers": {"window": {"size": 8, "head_dim": 8}}}
_NARROW = {"d_model": 32, "n_layer": 2, "intermediate_size": 32}
_KINDS = {
    "mamba": ("mamba-130m", {"d_model": 32, "n_layer": 2, "vocab_size": 257}),
    "mamba2": ("mamba2-130m", _MAMBA2 | {"num_hidden_layers": 2}),
    "ramba": ("ramba-370m", _HYBRID | _RAMBA),
    "mamba-nsa": ("mamba-nsa-370m", _HYBRID | {"num_hidden_layers": 2, "nsa_layers": [2], "sw_layers": [1]}),
    "hybrid": ("hybrid-tiny", _MIXED | {"layers": ["mamba", "attention", "mamba2", "window"]}),
    "hybrid-window": ("hybrid-tiny", _MIXED | {"layers": ["mamba2", "window"], "n_layer": 3, "tie_embeddings": False}),
    "mamba3": ("mamba3-tiny", {"d_model": 32, "n_layer": 2, "d_state": 8, "headdim": 16, "d_intermediate": 100}),
    "swa-hsa": ("swa-hsa-tiny", {"hidden_size": 32, "intermediate_size": 32, "chunk_size": 8, "sliding_window": 8}),
    "qwen3.5": (
        "qwen3.5-tiny",
        {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "full_attention_interval": 2},
    ),
    "granite": ("granite-tiny", {"hidden_size": 32, "shared_intermediate_size": 32, "logits_scaling": 1}),
    "bamba": (
        "bamba-tiny",
        {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "attn_layer_indices": [1]},
    ),
    "qwen3": ("qwen3-tiny", _NARROW),
    "olmo": ("olmo-hybrid-tiny", _NARROW),
    "lfm2": ("lfm2-tiny", _NARROW | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}),
    "falcon": ("falcon-h1-tiny", _NARROW | {"n_layer": 1, "mamba_d_ssm": 48, "ssm_multipliers": [1, 2, 1, 0.5, 1]}),
    "nemotron": ("nemotron-h-tiny", _NARROW | {"n_layer": 4, "mamba_num_heads": 2, "moe_intermediate_size": 16}),
    "qwen3.5-moe": ("qwen3.5-moe-tiny", _NARROW | {"n_layer": 1}),
    "qwen3-next": ("qwen3-next-tiny", _NARROW | {"n_layer": 1}),
    "llama": ("llama-tiny", {}),
    "megabyte": ("megabyte-tiny", {}),
    "megabyte-paper": ("megabyte-tiny", {"variant": "paper", "T_MAX": 128}),
    "d3pm": ("d3pm-demo", {"dim": 32, "n_layers": 1, "seq_length": 32}),
}
EVERY_KIND = list(_KINDS)
# The tests of commands leave out most published hybrids, which differ from the others in config and names alone.
KINDS = [kind for kind in _KINDS if kind not in ("qwen3", "olmo", "lfm2", "falcon", "qwen3.5-moe", "qwen3-next")]
EVERY_CAUSAL = [kind for kind in EVERY_KIND if kind != "d3pm"]
CAUSAL = [kind for kind in KINDS if kind != "d3pm"]


def tiny(kind, **overrides):
    preset, sizes = _KINDS[kind]
    torch.manual_seed(0)
    model = load_model(preset, **sizes | overrides)
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.data += 0.1 * torch.randn_like(weight)
    model.tokenizer_files = (own_tokenizer(model) or ByteTokenizer()).files()
    return model


def saved(kind, folder, **overrides):
    tiny(kind, **overrides).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def losses(model, ids):
    """Nats of each id after the first, from one plain call."""
    ids = torch.tensor(ids)
    return (
        torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none").double().numpy()
    )
