"""Llama at the shape of SmolLM2-135M, beside transformers with its default SDPA attention."""

import torch
from torch import Tensor

from ....models.base import LanguageModel
from ....models.loading import load_model
from .. import Case, Entrant, Setup, benchmark, training_step
from ..causal import Transformers, decoding_case, prefill_case, training_case

RIVALS = [Transformers(), Transformers("transformers + torch.compile", compiled=True)]


@benchmark("train", lengths=(1024,), sweep=(512, 1024, 2048, 4096))
def llama_train(setup: Setup) -> Case:
    """Llama's training step."""
    model, name = _model(setup)
    return training_case(model, setup, name, RIVALS)


@benchmark("train", lengths=(1024,), sweep=(256, 1024, 4096))
def llama_prefill(setup: Setup) -> Case:
    """Llama reading a prompt."""
    model, name = _model(setup)
    return prefill_case(model, setup, name, RIVALS)


@benchmark("train", lengths=(1024,), sweep=(16, 1024, 4096))
def llama_decode(setup: Setup) -> Case:
    """Llama decoding."""
    model, name = _model(setup)
    return decoding_case(model, setup, name, RIVALS[:1])  # a growing cache would compile again and again


@benchmark("train", lengths=(4096,), sweep=(1024, 4096, 16384, 65536), smoke_length=32)
def packed_attention(setup: Setup) -> Case:
    """A training step on 16 documents packed in one row, beside the same as 16 rows."""
    model = load_model(name := setup.pick("llama-1m", smoke="llama-tiny")).to(setup.device)
    ids, targets = setup.ids(model.vocab_size, 2, 16, setup.length // 16)
    reset = (torch.arange(ids.shape[1], device=setup.device) == 0).expand_as(ids)

    def entrant(name: str, ids: Tensor, **flags: Tensor) -> Entrant:
        return Entrant(name, lambda: training_step(model, lambda: model(ids, **flags).loss_sum, setup), is_ours=True)

    return Case(
        shape=f"{name}, 16 documents of {ids.shape[1]:,}",
        tokens=ids.numel(),
        flops=ids.numel() * model.flops_per_token(ids.shape[1]),
        ours=entrant("longzoo", ids.view(1, -1), targets=targets.view(1, -1), reset=reset.reshape(1, -1)),
        rivals=[entrant("ours on 16 rows", ids, targets=targets)],
    )


@benchmark("train", lengths=(4096,), sweep=(1024, 4096, 16384, 65536))
def window_train(setup: Setup) -> Case:
    """The training step of a stack of windows."""
    return training_case(load_model("hybrid-tiny", layers=["window"]), setup, "hybrid-tiny with windows of 128")


def _model(setup: Setup) -> tuple[LanguageModel, str]:
    name = setup.pick("llama-135m", smoke="llama-tiny")
    return load_model(name), name
