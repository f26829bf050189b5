"""MEGABYTE beside a Llama with as many parameters, and its cached generation beside recomputing."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ....models.base import LanguageModel
from ....models.generation import generate
from ....models.loading import load_model
from .. import Case, Entrant, Figures, Setup, benchmark, relative_error
from ..causal import training_case
from ..contest import TOLERANCE
from ..meters import seconds_per_call


@benchmark("train", lengths=(8192,), sweep=(1024, 2048, 8192))
def megabyte_train(setup: Setup) -> Case:
    """MEGABYTE's training step."""
    model, llama = _model(setup), load_model(setup.pick("llama-10m", smoke="llama-tiny"))
    rival = replace(training_case(llama, setup, "").ours, name=f"our Llama of {_size(llama)}", same_result=False)
    seen: list[Tensor] = []

    def others(ids: Tensor) -> list[Entrant]:
        seen.append(ids)
        return [rival]

    @torch.no_grad()
    def verify(results: Sequence[Tensor]) -> float:
        """The loss again, unfused and by the route that padded batches take."""
        ids = seen[0]
        logits = model(ids, mask=torch.ones_like(ids, dtype=torch.bool)).logits
        return relative_error(results[0], torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:]))

    return replace(training_case(model, setup, f"MEGABYTE of {_size(model)}", others=others), verify=verify)


@benchmark("train", lengths=(2048,), slow=True)
@torch.no_grad()
def megabyte_generate(setup: Setup) -> Figures:
    """MEGABYTE writing 512 bytes after a prompt, with its cache and by recomputing as the original does."""
    model, count = _model(setup).to(setup.device, setup.dtype), setup.pick(512, smoke=9)
    prompt = setup.ids(256, 1, setup.length)

    def cached() -> list[list[int]]:
        return generate(model, prompt, count, temperature=0)

    text = torch.cat((prompt, prompt.new_tensor(cached())), 1)
    recomputed: list[Tensor] = []

    def recompute() -> None:
        recomputed.extend(model(text[:, : setup.length + n], last_only=True).logits[0] for n in range(count))

    fast = statistics.median(seconds_per_call(cached, setup.device) for _ in range(3))
    slow = seconds_per_call(recompute, setup.device)
    logits = torch.cat(recomputed).float().index_fill(1, prompt.new_tensor(model.reserved_ids), -torch.inf)
    if relative_error(logits.gather(1, text[:, setup.length :].T), logits.amax(1, True)) > TOLERANCE[setup.dtype]:
        raise RuntimeError("cached generation chose other bytes than recomputing does")
    times = {f"cached, {_size(model)}": fast, "recomputing": slow}
    return Figures({name: {"seconds": s, "bytes/s": count / s, "time / ours": s / fast} for name, s in times.items()})


def _model(setup: Setup) -> LanguageModel:
    return load_model(setup.pick("megabyte-10m", smoke="megabyte-tiny"))


def _size(model: LanguageModel) -> str:
    return f"{sum(weight.numel() for weight in model.parameters()) / 1e6:.2f} M parameters"
