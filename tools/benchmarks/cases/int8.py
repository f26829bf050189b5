"""Models with 8-bit weights, beside llama.cpp's Q8_0 of the same weights in each of its settings."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ....models.base import LanguageModel
from ....models.layers.int8 import Int8Layer
from ....models.loading import load_model
from .. import Case, Entrant, Figures, Setup, benchmark, llama_cpp
from ..case import relative_error
from ..causal import DECODED, our_decoding, reading

TOLERANCE = 1e-3  # each layer rounds its inputs to 16 bits, and over a deep model that adds up to about 1e-4


@benchmark("train", lengths=(16,))
def int8_mamba_decode(setup: Setup) -> Case | Figures:
    """Mamba decoding with 8-bit weights."""
    return _case(setup, setup.pick("mamba-130m", smoke="mamba-tiny"), DECODED)


@benchmark("train", lengths=(16,))
def int8_mamba2_decode(setup: Setup) -> Case | Figures:
    """Mamba-2 decoding with 8-bit weights."""
    return _case(setup, setup.pick("mamba2-130m", smoke="mamba2-tiny"), DECODED)


@benchmark("train", lengths=(1024,), sweep=(16, 1024, 4096))
def int8_llama_decode(setup: Setup) -> Case | Figures:
    """Llama decoding with 8-bit weights."""
    return _case(setup, setup.pick("llama-135m", smoke="llama-tiny"), DECODED)


@benchmark("train", lengths=(512,), sweep=(256, 1024, 4096))
def int8_llama_prefill(setup: Setup) -> Case | Figures:
    """Llama reading a prompt with 8-bit weights."""
    return _case(setup, setup.pick("llama-135m", smoke="llama-tiny"), 0)


def _case(setup: Setup, preset: str, decoded: int) -> Case | Figures:
    """Decode that many tokens after a prompt or, if none, read the prompt."""
    if setup.device.type != "cpu":
        return Figures({"longzoo, int8": {"note": "runs on a CPU only"}})
    wide = load_model(preset)
    with tempfile.TemporaryDirectory() as folder:
        wide.save_pretrained(folder)
        model = load_model(folder, "int8")
    prompt, tokens = setup.ids(model.vocab_size, 1, setup.length), setup.ids(model.vocab_size, decoded, 1, 1).unbind()

    def entrant(name: str, model: LanguageModel) -> Entrant:
        prefill = torch.no_grad()(lambda: model(prompt, last_only=True).logits)
        return Entrant(name, lambda: our_decoding(model, prompt, tokens) if tokens else prefill)

    @torch.no_grad()
    def verify(results: Sequence[Tensor]) -> float:
        """Against one call of the float32 model, on the weights that the 8 bits stand for."""
        rounded = {f"{name}.weight": x.weight for name, x in model.named_modules() if isinstance(x, Int8Layer)}
        logits = torch.func.functional_call(wide, rounded, torch.cat([prompt, *tokens], 1), tie_weights=False).logits
        return relative_error(results[0], logits[:, -max(1, decoded) :])

    size = sum(x.nbytes for x in (*model.parameters(), *model.buffers()))  # the head is tied, so a token reads all
    in_float32 = replace(entrant("longzoo, float32 weights", wide), same_result=False, is_ours=True)
    yardsticks = [reading(size, decoded, setup.device)] if tokens else []
    return Case(
        shape=f"{preset}, batch 1, {f'{decoded} tokens after ' if tokens else ''}a prompt of {setup.length:,}",
        tokens=decoded or setup.length,
        bytes_read=decoded * size,
        ours=entrant("longzoo, int8", model),
        rivals=[*yardsticks, in_float32, *llama_cpp.entrants(wide, prompt, tokens, quantised=True)],
        verify=verify,
        tolerance=TOLERANCE,
    )
