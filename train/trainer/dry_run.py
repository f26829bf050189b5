"""What a run would be and cost, worked out on the meta device."""

import dataclasses
from typing import Any

from ...models.base import LanguageModel
from ...utils.cli import flag
from .engines.base import narrow_weights
from .memory import estimate_memory, shared_bytes
from .recipe import Recipe

_GIB = 2**30


def describe_plan(recipe: Recipe[Any]) -> str:
    settings, model = recipe.settings, recipe.plan.model
    lines = ["Settings"]
    idle = {*recipe.idle_flags(settings), *recipe.unused_settings()}
    for name, value in dataclasses.asdict(settings).items():
        if name not in idle:
            lines.append(f"  {flag(name)} {' '.join(map(str, value)) if isinstance(value, tuple) else value}")
    per_step = settings.rows_per_step * recipe.row_length
    flops = recipe.plan.flops_per_token(settings.seq_length) * per_step
    steps = recipe.planned_steps()
    memory = estimate_memory(recipe)
    on_gpu = sum(size for name, size in memory.items() if "(host)" not in name)
    split = f", of which {on_gpu / _GIB:.2f} on the GPU" if settings.offload and settings.device == "cuda" else ""
    lines += [
        describe_model(model),
        *(f"  {key}: {value}" for key, value in dataclasses.asdict(model.config).items()),
        f"Ranks: {describe_ranks(recipe)}",
        f"Updates: {steps:,}" if steps else "Updates: as many as the data allows",
        f"Tokens: {per_step:,} per update" + (f", {per_step * steps:,} in all" if steps else ""),
        f"FLOPs: {flops:.3g} per update" + (f", {flops * steps:.3g} in all" if steps else ""),
        f"Estimated memory per rank: {sum(memory.values()) / _GIB:.2f} GiB{split}",
        *(f"  {name}: {size / _GIB:.2f} GiB" for name, size in memory.items()),
    ]
    if traffic := estimate_traffic(recipe):
        lines.append(f"Estimated traffic per rank and update, each way: {sum(traffic.values()) / 2**20:,.2f} MiB")
        lines += (f"  {name}: {size / 2**20:,.2f} MiB" for name, size in traffic.items())
    return "\n".join(lines)


def describe_ranks(recipe: Recipe[Any]) -> str:
    sharing: int = recipe.settings.standard.context_parallel
    return f"{recipe.ranks.world_size}" + f" ({sharing} to a row)" * (sharing > 1)


def describe_model(model: LanguageModel) -> str:
    total, trained = (sum(x.numel() for x in model.parameters() if x.requires_grad or every) for every in (True, False))
    return f"Model: {model.family}, {total:,} parameters" + f" of which {trained:,} are trained" * (trained < total)


def estimate_traffic(recipe: Recipe[Any]) -> dict[str, float]:
    """Bytes that a rank receives in an update. It sends as many. Weights and gradients are taken to go round a ring."""
    s, model, ranks = recipe.settings, recipe.plan.model, recipe.ranks.world_size
    if ranks == 1 or s.strategy == "deepspeed":
        return {}
    whole, trained = (sum(4 * x.numel() for x in model.parameters() if x.requires_grad or every) for every in (1, 0))
    windows, micro_batches = recipe.row_length // s.seq_length, s.accumulation_steps or 1
    forward, backward = micro_batches * (2 * windows - 1), micro_batches * windows  # passes
    gathered = whole - sum(2 * x.numel() for block in model.blocks() for x in narrow_weights(block, s))
    moved = (forward + backward) * gathered + backward * trained if s.strategy == "fsdp" else 2 * trained
    ring = s.standard.shards(recipe.ranks)
    traffic = {"weights and gradients" if s.strategy == "fsdp" else "gradients": moved * (ring - 1) / ring}
    if ring < ranks:
        traffic["gradients between machines"] = backward * 2 * trained / ring * (ranks - ring) / ranks
    if shared := shared_bytes(recipe):
        passes = forward + backward * (1 + s.activation_checkpointing)
        traffic["between segments"] = passes * (s.standard.context_parallel - 1) * sum(shared)
    return traffic
