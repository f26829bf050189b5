"""RAMba beside the paper's baselines: Mamba-2 alone, with NSA layers, and full attention."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ....models.base import LanguageModel
from ....models.loading import load_model
from .. import Case, Entrant, Setup, benchmark, relative_error
from ..causal import DECODED, decoding_case, prefill_case, training_case

SWEEP = (1024, 4096, 16384, 65536)
LONGEST_DENSE = 16384  # on a CPU
Build = Callable[[LanguageModel, Setup, str], Case]


@benchmark("train", lengths=(4096,), sweep=SWEEP)
def ramba_train(setup: Setup) -> Case:
    """RAMba's training step."""

    def verify(results: Sequence[Tensor]) -> float:
        """The loss, from logits read in two calls."""
        logits = _in_two_calls(model, ids := inputs[0], setup.length // 3)
        return relative_error(results[0], torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:]))

    model, inputs = _watched_ramba(setup)
    return _beside_baselines(training_case, model, setup, verify)


@benchmark("train", lengths=(16384,), sweep=SWEEP)
def ramba_prefill(setup: Setup) -> Case:
    """RAMba reading a prompt."""

    def verify(results: Sequence[Tensor]) -> float:
        return relative_error(results[0], _in_two_calls(model, inputs[0], setup.length // 3)[:, -1:])

    model, inputs = _watched_ramba(setup)
    return _beside_baselines(prefill_case, model, setup, verify)


@benchmark("train", lengths=(16384,), sweep=SWEEP)
def ramba_decode(setup: Setup) -> Case:
    """RAMba decoding after a long prompt."""

    def verify(results: Sequence[Tensor]) -> float:
        """The decoded logits, from the same tokens read in one call."""
        count = results[0].shape[1]
        ids = torch.cat(inputs[: 1 + count], 1)
        return relative_error(results[0], _in_two_calls(model, ids, 1)[:, -count:])

    model, inputs = _watched_ramba(setup)
    return _beside_baselines(decoding_case, model, setup, verify)


def _sizes(setup: Setup) -> tuple[int, dict[str, int], dict[str, int]]:
    width, state, size, top_k = setup.pick((256, 64, 64, 8), smoke=(32, 8, 4, 2))
    mamba = {"vocab_size": 256, "hidden_size": width, "num_heads": width // 16, "head_dim": 32, "state_size": state}
    return width, mamba, {"num_attention_heads": 4, "chunk_size": size, "chunk_topk": top_k, "segment_size": -1}


def _watched_ramba(setup: Setup) -> tuple[LanguageModel, list[Tensor]]:
    """The model, and a list that collects the ids of its first calls."""
    width, mamba, sparse = _sizes(setup)
    layers = {"num_lower_layers": 2, "num_upper_layers": 2, "num_mamba_per_gca": 1, "retrieval_dim": width}
    sizes: dict[str, Any] = mamba | sparse | layers
    model: Any = load_model("ramba-370m", **sizes)
    inputs: list[Tensor] = []
    embeddings = model.get_input_embeddings()  # a hook on the whole model would turn fast decoding off
    embeddings.register_forward_pre_hook(lambda _, args: inputs.append(args[0]) if len(inputs) <= DECODED else None)
    return model, inputs


@torch.no_grad()
def _in_two_calls(model: LanguageModel, ids: Tensor, cut: int) -> Tensor:
    first = model(ids[:, :cut])
    return torch.cat((first.logits, model(ids[:, cut:], first.state).logits), 1).float()


def _beside_baselines(
    build: Build, model: LanguageModel, setup: Setup, verify: Callable[[Sequence[Tensor]], float]
) -> Case:
    width, mamba, sparse = _sizes(setup)
    llama = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4, "num_key_value_heads": 1}

    def baseline(name: str, preset: str, longest: int | None = None, **sizes: Any) -> Entrant:
        return Entrant(
            name,
            lambda: build(load_model(preset, **sizes), setup, "").ours.prepare(),
            same_result=False,
            is_ours=True,
            max_length=longest if setup.device.type == "cpu" else None,
        )

    case = build(model, setup, f"width {width}, 4 Mamba blocks, 2 HSA layers")
    rivals = [
        baseline("Mamba-2 alone", "mamba2-130m", **mamba, num_hidden_layers=4),
        baseline("Mamba-2 + 2 NSA layers", "mamba-nsa-370m", **mamba, **sparse, num_hidden_layers=4, nsa_layers=(3, 4)),
        baseline("Llama, 4 layers", "llama-tiny", LONGEST_DENSE, **llama, num_hidden_layers=4),
    ]
    return dataclasses.replace(case, rivals=rivals, verify=verify)
