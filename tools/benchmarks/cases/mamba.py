"""Mamba as a whole model."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ....models.base import LanguageModel
from ....models.generation import prefill
from ....models.loading import load_model
from .. import Case, Entrant, Setup, Work, benchmark, relative_error, training_step
from ..causal import Transformers, decoding_case, prefill_case, training_case

PLAIN = Transformers()  # on a GPU this calls mamba-ssm's kernels where they are installed
MAMBAPY = Transformers("transformers + mambapy", {"use_mambapy": True}, needs=("mambapy",), max_length=4096)
COMPILED = Transformers("transformers + torch.compile", compiled=True, max_length=4096)  # takes its associative scan


@benchmark("train", lengths=(2048,), sweep=(1024, 4096, 16384, 65536))
def mamba_train(setup: Setup) -> Case:
    """Mamba's training step."""
    model, shape = _byte_model(setup)

    def mamba_ssm(ids: Tensor) -> Work:
        twin = _mamba_ssm_twin(model)
        return training_step(twin, lambda: F.cross_entropy(twin(ids).logits[0, :-1], ids[0, 1:]), setup)

    # The backward of transformers' step-by-step scan is quadratic in the length.
    plain = PLAIN if setup.device.type == "cuda" else replace(PLAIN, max_length=256)
    case = training_case(model, setup, shape, [MAMBAPY, plain, COMPILED], _on_gpu(mamba_ssm))
    return replace(case, flops=3 * setup.length * _matmul_flops(model))


@benchmark("train", lengths=(2048,), sweep=(256, 1024, 4096, 16384))
def mamba_prefill(setup: Setup) -> Case:
    """Mamba reading a prompt."""
    model, shape = _published_model(setup)

    def mamba_ssm(ids: Tensor) -> Callable[[], Tensor]:
        twin = _mamba_ssm_twin(model)
        return torch.inference_mode()(lambda: twin(ids, num_last_tokens=1).logits)

    case = prefill_case(model, setup, shape, [replace(PLAIN, max_length=4096), MAMBAPY, COMPILED], _on_gpu(mamba_ssm))
    return replace(case, flops=setup.length * _matmul_flops(model.get_submodule("backbone")))


@benchmark("train", lengths=(1024, 4096, 16384, 65536, 262144))
def mamba_long_prefill(setup: Setup) -> Case:
    """A small Mamba reading a long prompt in slices, as generation does."""
    model, shape = _byte_model(setup)
    model.to(setup.device, setup.dtype).eval()
    ids = setup.ids(model.vocab_size, 1, setup.length)

    @torch.no_grad()
    def read(slice_length: int) -> torch.Tensor:
        return prefill(model, ids, slice_length)[0]

    return Case(
        shape=f"{shape}, {setup.length:,} tokens",
        tokens=setup.length,
        flops=setup.length * _matmul_flops(model.get_submodule("backbone")),
        ours=Entrant("longzoo", lambda: functools.partial(read, 4096)),
        verify=lambda results: relative_error(results[0], read(setup.pick(1000, smoke=7))),
    )


@benchmark("train", lengths=(16,))
def mamba_decode(setup: Setup) -> Case:
    """Mamba decoding."""
    model, shape = _published_model(setup)
    return decoding_case(model, setup, shape, [PLAIN, COMPILED], _on_gpu(functools.partial(_mamba_ssm_decoding, model)))


def _byte_model(setup: Setup) -> tuple[LanguageModel, str]:
    width, layers = setup.pick((256, 4), smoke=(16, 2))
    model = load_model("mamba-130m", d_model=width, n_layer=layers, vocab_size=256)
    return model, f"width {width}, {layers} layers"


def _published_model(setup: Setup) -> tuple[LanguageModel, str]:
    return _byte_model(setup) if setup.smoke else (load_model("mamba-130m"), "mamba-130m")


def _matmul_flops(module: nn.Module) -> int:
    """Per token, forward. `flops_per_token` also counts the scan, which would flatter our share of the matmul rate."""
    return sum(2 * part.weight.numel() for part in module.modules() if isinstance(part, nn.Linear))


def _on_gpu(prepare: Callable[..., Any]) -> Callable[..., list[Entrant]]:
    return lambda *inputs: [Entrant("mamba-ssm", lambda: prepare(*inputs), needs=("mamba_ssm",), device="cuda")]


def _mamba_ssm_twin(model: LanguageModel) -> Any:
    from mamba_ssm.models.config_mamba import MambaConfig
    from mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel

    weights = {model.export_name(name).replace("embeddings", "embedding"): w for name, w in model.named_parameters()}
    embedding = weights["backbone.embedding.weight"]
    vocabulary, width = embedding.shape
    config = MambaConfig(d_model=width, n_layer=len(model.blocks()), vocab_size=vocabulary, pad_vocab_size_multiple=1)
    twin = MambaLMHeadModel(config, device=embedding.device, dtype=embedding.dtype)
    twin.load_state_dict({"lm_head.weight": embedding, **weights})
    return twin


def _mamba_ssm_decoding(model: LanguageModel, prompt: Tensor, tokens: Sequence[Tensor]) -> Work:
    """With its CUDA graph, as `generate(cg=True)` runs it."""
    from mamba_ssm.utils.generation import update_graph_cache

    twin = _mamba_ssm_twin(model).eval()
    length, total = prompt.shape[1], prompt.shape[1] + len(tokens)
    graph = update_graph_cache(twin, None, 1, length, total)
    position = torch.zeros_like(tokens[0])  # Mamba ignores it

    @torch.inference_mode()
    def read_prompt() -> None:
        graph.inference_params.reset(total, 1)
        twin(prompt, inference_params=graph.inference_params, num_last_tokens=1)

    @torch.inference_mode()
    def run() -> list[Tensor]:
        return [graph.run(token, position, length + step) for step, token in enumerate(tokens)]

    return Work(run, read_prompt, arrange=lambda results: torch.cat(list(results), dim=1))
