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
from torch import Tensor

from ..exporting.gguf_file import write_gguf
from .case import Entrant, Work

# The settings of its attention, which are tried beside a float32 cache without flash attention.
CACHES: dict[str, dict[str, Any]] = {
    "float16 cache": {"cache": "F16"},
    "float16 cache, flash": {"cache": "F16", "flash": True},
}
QUANTISED_CACHES = CACHES | {"Q8_0 cache, flash": {"cache": "Q8_0", "flash": True}}


def entrants(model: Any, prompt: Tensor, tokens: Sequence[Tensor] = (), quantised: bool = False) -> list[Entrant]:
    """They read `prompt` or, after it, decode `tokens`. Only the one that is all float32 can agree with ours."""
    if model.family not in ("mamba", "mamba2", "llama") or model.lm_head.weight.dtype != torch.float32:
        return []
    title = "llama.cpp, Q8_0" if quantised else "llama.cpp"

    def entrant(name: str, options: dict[str, Any]) -> Entrant:
        def prepare() -> Work:
            engine = Engine(model, prompt.shape[1] + len(tokens), quantised, **options)
            return engine.decoding(prompt, tokens) if tokens else Work(lambda: engine.read(prompt), engine.forget)

        return Entrant(name, prepare, needs=("llama_cpp",), device="cpu", same_result=not (quantised or options))

    caches = {} if model.family != "llama" else QUANTISED_CACHES if quantised else CACHES
    return [entrant(title, {}), *(entrant(f"{title}, {name}", options) for name, options in caches.items())]


class Engine:
    """Through its C interface, so that no Python of the binding's is timed. `cache` is one of ggml's types."""

    def __init__(self, model: Any, length: int, quantised: bool = False, cache: str = "F32", flash: bool = False):
        import llama_cpp as api

        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        api.llama_backend_init()
        self.api, self.vocab_size, loading = api, model.vocab_size, api.llama_model_default_params()
        loading.use_mmap = False  # a file's pages cannot be huge
        with tempfile.TemporaryDirectory() as folder:
            write_gguf(file := Path(folder, "model.gguf"), model, None, "q8_0" if quantised else "float32")
            weights = api.llama_model_load_from_file(bytes(file), loading)
        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = length
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.type_k = settings.type_v = getattr(api, f"GGML_TYPE_{cache}")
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

    def decode(self, ids: Tensor) -> Tensor:
        """(1, length, vocabulary): the logits after each of `ids`, which start a text and are read one at a time."""
        self.forget()
        return torch.cat([self.read(token) for token in ids.flatten()], 1)

    def decoding(self, prompt: Tensor, tokens: Sequence[Tensor]) -> Work:
        self.read(prompt)
        state = (ctypes.c_uint8 * self.api.llama_state_get_size(self.context))()
        size = self.api.llama_state_get_data(self.context, state, len(state))
        return Work(
            lambda: [self.read(token) for token in tokens],
            before=lambda: self.api.llama_state_set_data(self.context, state, size),
            arrange=lambda results: torch.cat(list(results), 1),
        )
