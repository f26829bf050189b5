"""llama.cpp as a rival, on the weights of a Mamba, Mamba-2 or Llama."""

import ctypes
import logging
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from .case import Entrant, Work

_MATRICES = ("ssm_in", "ssm_out", "ssm_x", "attn_q", "attn_k", "attn_v", "attn_output", "ffn", "token_embd", "output.")


def entrants(model: Any, prompt: Tensor, tokens: Sequence[Tensor] = ()) -> list[Entrant]:
    """They read `prompt` or, after it, decode `tokens`. Only the one that is all float32 can agree with ours."""
    if model.family not in ("mamba", "mamba2", "llama") or model.lm_head.weight.dtype != torch.float32:
        return []

    def entrant(name: str, **options: bool) -> Entrant:
        def prepare() -> Work:
            engine = _Engine(model, prompt.shape[1] + len(tokens), **options)
            return engine.decoding(prompt, tokens) if tokens else Work(lambda: engine.read(prompt), engine.forget)

        return Entrant(name, prepare, needs=("llama_cpp", "gguf"), device="cpu", same_result=not options)

    caches = [
        entrant("llama.cpp, float16 cache", half_cache=True),
        entrant("llama.cpp, float16 cache, flash", half_cache=True, flash=True),
    ]
    quantised = entrant("llama.cpp, Q8_0", quantised=True, half_cache=True, flash=True)
    return [entrant("llama.cpp"), *(caches if model.family == "llama" else []), quantised]


class _Engine:
    """Through its C interface, so that no Python of the binding's is timed."""

    def __init__(self, model: Any, length: int, quantised: bool = False, half_cache: bool = False, flash: bool = False):
        import llama_cpp as api

        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        api.llama_backend_init()
        self.api, self.vocab_size, loading = api, model.vocab_size, api.llama_model_default_params()
        loading.use_mmap = False  # a file's pages cannot be huge
        with tempfile.TemporaryDirectory() as folder:
            weights = api.llama_model_load_from_file(bytes(_write_gguf(model, Path(folder), quantised)), loading)
        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = length
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.type_k = settings.type_v = api.GGML_TYPE_F16 if half_cache else api.GGML_TYPE_F32
        settings.flash_attn_type = int(flash)
        self.context = weights and api.llama_init_from_model(weights, settings)
        if not self.context:
            raise RuntimeError("llama.cpp did not load the model")
        weakref.finalize(self, api.llama_model_free, weights)
        weakref.finalize(self, api.llama_free, self.context)  # the later one runs first

    def read(self, ids: Tensor) -> Tensor:
        """(1, 1, vocabulary): the logits after the last of `ids`."""
        tokens = (ctypes.c_int32 * ids.numel())(*ids.flatten().tolist())
        if status := self.api.llama_decode(self.context, self.api.llama_batch_get_one(tokens, len(tokens))):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = np.ctypeslib.as_array(self.api.llama_get_logits_ith(self.context, -1), (1, 1, self.vocab_size))
        return torch.from_numpy(logits.copy())

    def forget(self) -> None:
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), True)

    def decoding(self, prompt: Tensor, tokens: Sequence[Tensor]) -> Work:
        self.read(prompt)
        state = (ctypes.c_uint8 * self.api.llama_state_get_size(self.context))()
        size = self.api.llama_state_get_data(self.context, state, len(state))
        return Work(
            lambda: [self.read(token) for token in tokens],
            before=lambda: self.api.llama_state_set_data(self.context, state, size),
            arrange=lambda results: torch.cat(list(results), 1),
        )


def _write_gguf(model: Any, folder: Path, quantised: bool) -> Path:
    import gguf

    mixer, layers = model.backbone.mixers()[0], len(model.blocks())
    c, writer = mixer.config, gguf.GGUFWriter(file := folder / "model.gguf", model.family)
    sizes = dict(context_length=2**20, embedding_length=model.width, block_count=layers, vocab_size=model.vocab_size)
    sizes |= dict(layer_norm_rms_eps=model.backbone.norm_f.eps, tokenizer_model="none")
    if model.family == "llama":
        sizes |= dict(head_count=c.heads, head_count_kv=c.kv_heads, rope_freq_base=c.rope.theta)
        sizes |= dict(feed_forward_length=model.config.intermediate_size, rope_dimension_count=c.head_dim)
    else:
        sizes |= dict(feed_forward_length=0, head_count=0, ssm_inner_size=mixer.out_proj.in_features)
        sizes |= dict(ssm_conv_kernel=mixer.conv1d.kernel_size[0], ssm_state_size=mixer.blank_state.ssm.shape[-1])
        sizes |= dict(ssm_time_step_rank=len(mixer.D) if model.family == "mamba2" else c.rank)
        sizes |= dict(ssm_group_count=c.n_groups) if model.family == "mamba2" else {}
    for name, value in sizes.items():
        getattr(writer, f"add_{name}")(value)

    model.save_pretrained(folder / "ours")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[model.family.upper()], layers)
    for key, weight in load_file(folder / "ours/model.safetensors").items():
        name = names.get_name(key.replace("dt_bias", "dt_proj.bias"), try_suffixes=(".weight", ".bias"))
        data, kind = _as_stored(name, weight, model.family, c).contiguous().numpy(), gguf.GGMLQuantizationType.F32
        if quantised and data.ndim == 2 and data.shape[1] % 32 == 0 and any(part in name for part in _MATRICES):
            kind = gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor(name, gguf.quantize(data, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def _as_stored(name: str, weight: Tensor, family: str, config: Any) -> Tensor:
    match name.split(".")[2:]:
        case ["attn_q" | "attn_k", _]:  # its rotary pairs are adjacent
            return weight.view(-1, 2, config.head_dim // 2, weight.shape[1]).transpose(1, 2).flatten(0, 2)
        case ["ssm_conv1d", "weight"]:
            return weight.squeeze(1)
        case ["ssm_a"]:
            return -weight.exp().view(len(weight), -1)
        case ["ssm_d"] if family == "mamba2":
            return weight[:, None]
        case ["ssm_norm", _]:
            return weight.view(config.n_groups, -1)
    return weight
