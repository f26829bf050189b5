"""Writing a model as one GGUF file, which llama.cpp and the programs built on it run."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from ...models.base import LanguageModel
from ...utils.data.chat import Chat
from ...utils.errors import UserError
from ...utils.generation import endings
from ...utils.inference import sampling_options
from ...utils.tokenizer import Tokenizer
from .gguf_architectures import architecture_of
from .gguf_tokenizer import tokenizer_metadata

KINDS = {"float32": Kind.F32, "float16": Kind.F16, "bfloat16": Kind.BF16, "q8_0": Kind.Q8_0}
# Matrices that stay in float32: llama.cpp's kernels demand it, or a rounding error there would choose another expert.
_EXACT = ("ssm_conv1d", "shortconv.conv", "ssm_a", "ssm_d", "ssm_norm", "ffn_gate_inp", "ffn_gate_inp_shexp")
_SAMPLING = {
    "temperature": "sampling_temp",
    "top_k": "sampling_top_k",
    "top_p": "sampling_top_p",
    "min_p": "sampling_min_p",
    "repetition_penalty": "sampling_penalty_repeat",
}


def write_gguf(file: Path, model: LanguageModel, tokenizer: Tokenizer | None, dtype: str, name: str = "model") -> None:
    """Without a tokenizer, llama.cpp can be given only ids.

    With one, the rows that pad the vocabulary beyond it are left out, since llama.cpp would draw them.
    """
    architecture, kind = architecture_of(model), KINDS[dtype]
    vocab_size = tokenizer.vocab_size if tokenizer else model.vocab_size
    metadata: dict[str, Any] = {"name": name, "vocab_size": vocab_size, "tokenizer_model": "none"}
    metadata["file_type"] = gguf.LlamaFileType["ALL_F32" if kind is Kind.F32 else f"MOSTLY_{kind.name}"]
    metadata["quantization_version"] = gguf.GGML_QUANT_VERSION
    metadata |= architecture.metadata()
    metadata |= {_SAMPLING[key]: value for key, value in sampling_options(model, {}).items()}
    if tokenizer:
        end_ids, _ = endings(model, tokenizer, Chat(tokenizer.chat_templates, tokenizer))
        metadata |= tokenizer_metadata(tokenizer, [token for token in end_ids if token < vocab_size])
    writer = gguf.GGUFWriter(file, architecture.name)
    try:
        for key, value in metadata.items():
            if value is not None:
                getattr(writer, f"add_{key}")(value)
        for key, weight in architecture.tensors():
            rows = weight[:vocab_size] if key in ("token_embd.weight", "output.weight") else weight
            own = _kind_for(key, rows, kind)
            writer.add_tensor(key, _encoded(key, rows, own), raw_dtype=own)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _kind_for(key: str, weight: Tensor, wanted: Kind) -> Kind:
    if weight.dim() == 1 or key.removesuffix(".weight").endswith(_EXACT):
        return Kind.F32
    block = gguf.GGML_QUANT_SIZES[wanted][0]  # Q8_0 has one scale for every 32 weights of a row
    return Kind.F16 if weight.shape[-1] % block else wanted


def _encoded(key: str, weight: Tensor, kind: Kind) -> Any:
    if kind in (Kind.F16, Kind.Q8_0) and weight.abs().max() > np.finfo(np.float16).max:
        raise UserError(f"{key} is too large for {kind.name}; use --dtype bfloat16 or float32")
    return gguf.quantize(weight.float().contiguous().numpy(), kind)
