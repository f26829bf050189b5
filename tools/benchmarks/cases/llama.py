"""Llama at the shape of SmolLM2-135M, beside transformers with its default SDPA attention."""

from ....models.base import LanguageModel
from ....models.loading import load_model
from .. import Case, Setup, benchmark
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


def _model(setup: Setup) -> tuple[LanguageModel, str]:
    name = setup.pick("llama-135m", smoke="llama-tiny")
    return load_model(name), name
