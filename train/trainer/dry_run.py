"""What a run would be and cost, worked out on the meta device."""

import dataclasses
from typing import Any

from ...models.base import LanguageModel
from ...models.plan import ModelPlan
from ...utils.flags import declarations, flag, unmet_needs
from ...utils.ranks import Ranks
from ..config.settings import TrainSettings
from .branch import find_origin
from .engines.base import narrow_weights
from .memory import estimate_memory, shared_bytes
from .preparation import check_plan, fit_settings, fit_warmup
from .recipe import Recipe
from .resolve import Resolved

_GIB = 2**30


def describe_plan(recipe: Recipe[Any], resolved: Resolved[Any]) -> str:
    settings, model, ranks = recipe.settings, recipe.plan.model, recipe.ranks
    check_plan(recipe)
    fit_settings(recipe, resolved, find_origin(settings, recipe.name, "branch_from" in resolved.given))
    if steps := recipe.planned_steps():
        fit_warmup(recipe, resolved, steps)
    lines = ["Settings"]
    hidden = [name for name, declared in declarations(type(settings)).items() if declared.hidden]
    idle = {*hidden, *unmet_needs(settings), *recipe.unused_settings()}
    for name, value in dataclasses.asdict(settings).items():
        if name not in idle:
            lines.append(f"  {flag(name)} {' '.join(map(str, value)) if isinstance(value, tuple) else value}")
    per_step = settings.rows_per_step * recipe.row_length
    flops = recipe.plan.flops_per_token(settings.seq_length) * per_step
    memory = estimate_memory(recipe.plan, settings, ranks)
    on_gpu = sum(size for name, size in memory.items() if "(host)" not in name)
    split = f", of which {on_gpu / _GIB:.2f} on the GPU" if settings.offload and settings.device == "cuda" else ""
    lines += [
        describe_model(model),
        *(f"  {key}: {value}" for key, value in dataclasses.asdict(model.config).items()),
        f"Ranks: {describe_ranks(settings, ranks)}",
        f"Updates: {steps:,}" if steps else "Updates: as many as the data allows",
        f"Tokens: {per_step:,} per update" + (f", {per_step * steps:,} in all" if steps else ""),
        f"FLOPs: {flops:.3g} per update" + (f", {flops * steps:.3g} in all" if steps else ""),
        f"Estimated memory per rank: {sum(memory.values()) / _GIB:.2f} GiB{split}",
        *(f"  {name}: {size / _GIB:.2f} GiB" for name, size in memory.items()),
    ]
    if recipe.fine_tunes and settings.preset == "demo":
        lines.append("On small data, a trained model's default batch, updates and warm-up are lower than these")
    if traffic := estimate_traffic(recipe.plan, settings, ranks):
        lines.append(f"Estimated traffic per rank and update, each way: {sum(traffic.values()) / 2**20:,.2f} MiB")
        lines += (f"  {name}: {size / 2**20:,.2f} MiB" for name, size in traffic.items())
    return "\n".join(lines)


def describe_ranks(s: TrainSettings, ranks: Ranks) -> str:
    return f"{ranks.world_size} ({s.context_parallel} to a row)" if s.context_parallel > 1 else str(ranks.world_size)


def describe_model(model: LanguageModel) -> str:
    total, trained = _count_parameters(model)
    which = f" of which {trained:,} are trained" if trained < total else ""
    return f"Model: {model.family}, {total:,} parameters{which}"


def _count_parameters(model: LanguageModel) -> tuple[int, int]:
    """All, and those that are trained."""
    return sum(x.numel() for x in model.parameters()), sum(x.numel() for x in model.parameters() if x.requires_grad)


def estimate_traffic(plan: ModelPlan, s: TrainSettings, all_ranks: Ranks) -> dict[str, float]:
    """Bytes that a rank receives in an update. It sends as many. Weights and gradients are taken to go round a ring."""
    model, ranks = plan.model, all_ranks.world_size
    if ranks == 1 or s.strategy == "deepspeed":
        return {}
    whole, trained = (4 * count for count in _count_parameters(model))  # bytes
    windows, micro_batches = s.windows, s.accumulation_steps or 1
    forward, backward = micro_batches * (2 * windows - 1), micro_batches * windows  # passes
    gathered = whole - sum(2 * x.numel() for block in model.blocks() for x in narrow_weights(block, s))
    moved = (forward + backward) * gathered + backward * trained if s.strategy == "fsdp" else 2 * trained
    ring = s.shards(all_ranks)
    traffic = {"weights and gradients" if s.strategy == "fsdp" else "gradients": moved * (ring - 1) / ring}
    if ring < ranks:
        traffic["gradients between machines"] = backward * 2 * trained / ring * (ranks - ring) / ranks
    if shared := shared_bytes(plan, s):
        passes = forward + backward * (1 + s.activation_checkpointing)
        traffic["between segments"] = passes * (s.context_parallel - 1) * sum(shared)
    return traffic
