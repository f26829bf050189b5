"""What a run would be and cost, worked out on the meta device."""

import dataclasses
from typing import Any

from ...models.base import LanguageModel
from ...models.limits import MAX_LENGTH, require_memory
from ...utils.cli import flag
from ...utils.errors import UserError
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
    lines += [
        describe_model(model),
        *(f"  {key}: {value}" for key, value in dataclasses.asdict(model.config).items()),
        f"Ranks: {recipe.ranks.world_size}",
        f"Updates: {steps:,}" if steps else "Updates: as many as the data allows",
        f"Tokens: {per_step:,} per update" + (f", {per_step * steps:,} in all" if steps else ""),
        f"FLOPs: {flops:.3g} per update" + (f", {flops * steps:.3g} in all" if steps else ""),
        f"Estimated memory per rank: {sum(memory.values()) / _GIB:.2f} GiB",
        *(f"  {name}: {size / _GIB:.2f} GiB" for name, size in memory.items()),
    ]
    return "\n".join(lines)


def describe_model(model: LanguageModel) -> str:
    total, trained = (sum(x.numel() for x in model.parameters() if x.requires_grad or every) for every in (True, False))
    return f"Model: {model.family}, {total:,} parameters" + f" of which {trained:,} are trained" * (trained < total)


def require_room(recipe: Recipe[Any]) -> None:
    """Refuse a run that is past the limits or, by our estimate, past the memory, before anything is allocated."""
    s, ranks = recipe.settings, recipe.ranks
    if recipe.row_length > MAX_LENGTH:
        raise UserError(f"rows of {recipe.row_length:,} tokens are over the limit, {MAX_LENGTH:,}; lower --seq-length")
    memory = estimate_memory(recipe)
    memory["batches (host)"] = 16 * s.rows_per_step // ranks.world_size * recipe.row_length
    on_host = {name: size for name, size in memory.items() if "host" in name or recipe.device.type == "cpu"}
    remedy = "lower --micro-batch-size, --seq-length or the model's size; --dry-run shows the parts"
    require_memory(sum(on_host.values()) * ranks.local_size, "the run's tensors", remedy)
    require_memory(sum(memory.values()) - sum(on_host.values()), "the run's tensors", remedy, recipe.device)


def estimate_memory(recipe: Recipe[Any]) -> dict[str, float]:
    """Bytes per rank. Activations are taken to be twice the outputs of the blocks' matrices."""
    settings, model, ranks = recipe.settings, recipe.plan.model, recipe.ranks.world_size
    stage = {"ddp": 0, "fsdp": 3, "deepspeed": settings.zero_stage}[settings.strategy]
    whole = 4 * sum(parameter.numel() for parameter in model.parameters())
    learning = {name: 4 * x.numel() for name, x in model.named_parameters() if x.requires_grad}
    trained, optimizer = sum(learning.values()), settings.standard.optimizer
    moments = {"sgd": 0, "adafactor": 0}.get(optimizer, 2) * trained  # Adafactor's are vectors
    moments -= sum(size for name, size in learning.items() if optimizer == "muon" and model.role(name) == "matrix")
    blocks = [list(block.parameters()) for block in model.blocks()]
    sizes = [4 * sum(parameter.numel() for parameter in block) for block in blocks]
    shapes = [[parameter.shape for parameter in block if parameter.dim() == 2] for block in blocks]
    matrices = list(zip(shapes, model.block_strides(), strict=True))
    widths = [2 * sum(shape[0] for shape in block) / stride for block, stride in matrices]
    if settings.activation_checkpointing:  # each block's input, in float32, and one block in full
        widths = [max(widths), *(2 * block[0][1] / stride for block, stride in matrices if block)]
    number = 2 if settings.precision == "bf16-mixed" else 4
    host = " (host)" if settings.offload else ""
    memory = {
        "weights" + (host if stage == 3 else ""): whole / (ranks if stage == 3 else 1),
        "gradients" + (host if stage >= 2 else ""): trained / (ranks if stage >= 2 else 1),
        "optimiser state" + host: moments / (ranks if stage >= 1 else 1),
        "activations": settings.rows_per_pass * settings.seq_length * number * sum(widths),
    }
    if stage == 3:  # what lies outside the blocks and two blocks, each with its gradient
        memory["gathered weights"] = 2 * (whole - sum(sizes) + 2 * max(sizes))
    return memory
