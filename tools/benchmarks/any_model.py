"""The benchmarks of --model: any model's training step, prefill and decoding."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...models.base import LanguageModel
from ...models.plan import ModelPlan
from ...train.trainer import ModelSettings
from ...train.trainer.starting_model import plan_start
from .case import Benchmark, Case, Entrant, Setup, training_step
from .causal import Transformers, decoding_case, prefill_case, training_case

SWEEP = (256, 1024, 4096, 16384)


def model_benchmarks(name: str, changes: Sequence[str], batch: int) -> dict[str, Benchmark]:
    """On random weights, beside stock transformers where that loads the model."""
    plan = plan_start(ModelSettings(model=name, set=tuple(changes), from_scratch=True))
    size = f"{' '.join([name, *changes])}, {sum(x.numel() for x in plan.model.parameters()):,} parameters"
    rivals = [Transformers()] if _loads_in_transformers(plan) else []
    longest = plan.model.max_length or 2**62

    def entry(kind: str, title: str, length: int, build: Callable[[LanguageModel, Setup], Case]) -> Benchmark:
        lengths, sweep = (min(length, longest // 2),), [n for n in SWEEP if n < longest]
        return Benchmark(f"model_{kind}", "train", title, lambda s: build(plan.load(), s), lengths, sweep, 24, False)

    def train(model: LanguageModel, setup: Setup) -> Case:
        return (
            training_case(model, setup, size, rivals, batch=batch)
            if model.causal
            else _denoising(model, setup, size, batch)
        )

    found = [entry("train", "A training step.", 1024, train)]
    if plan.model.causal:
        found.append(entry("prefill", "Reading a prompt.", 1024, lambda m, s: prefill_case(m, s, size, rivals)))
        found.append(entry("decode", "Decoding.", 256, lambda m, s: decoding_case(m, s, size, rivals)))
    return {benchmark.name: benchmark for benchmark in found}


def _loads_in_transformers(plan: ModelPlan) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return plan.model.description().config.get("model_type") in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def _denoising(model: LanguageModel, setup: Setup, size: str, batch: int) -> Case:
    ids = setup.ids(model.vocab_size, batch, setup.length)

    def loss() -> Tensor:
        return torch.div(model(ids, t=1, targets=ids).loss_sum, ids.numel())

    return Case(
        shape=f"{size}, {batch} × {setup.length:,} tokens",
        tokens=ids.numel(),
        flops=ids.numel() * model.flops_per_token(setup.length),
        ours=Entrant("longzoo", lambda: training_step(model.to(setup.device), loss, setup)),
    )
