"""What a run would be and cost, worked out on the meta device."""

import dataclasses
from typing import Any

from ...models.base import LanguageModel
from ...models.layers.mixer import mixer_of
from ...models.limits import MAX_LENGTH, require_memory
from ...models.state import tensors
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
        f"Ranks: {describe_ranks(recipe)}",
        f"Updates: {steps:,}" if steps else "Updates: as many as the data allows",
        f"Tokens: {per_step:,} per update" + (f", {per_step * steps:,} in all" if steps else ""),
        f"FLOPs: {flops:.3g} per update" + (f", {flops * steps:.3g} in all" if steps else ""),
        f"Estimated memory per rank: {sum(memory.values()) / _GIB:.2f} GiB",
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


def require_room(recipe: Recipe[Any]) -> None:
    """Refuse a run that is past the limits or, by our estimate, past the memory, before anything is allocated."""
    s, ranks = recipe.settings, recipe.ranks
    if recipe.row_length > MAX_LENGTH:
        raise UserError(f"rows of {recipe.row_length:,} tokens are over the limit, {MAX_LENGTH:,}; lower --seq-length")
    memory = estimate_memory(recipe)
    memory["batches (host)"] = 16 * s.rows_per_pass * (s.accumulation_steps or 1) * recipe.row_length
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
    shapes = [
        [x.shape for name, x in block.named_parameters() if x.dim() == 2 and not name.endswith("A_log")]
        for block in model.blocks()
    ]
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
        "activations": settings.rows_per_pass * settings.segment_length * number * sum(widths),
    }
    if (windows := recipe.row_length // settings.seq_length) > 1:
        state = sum(tensor.nbytes for tensor in tensors(model.zero_state(settings.rows_per_pass, "meta")))
        memory["states between windows"] = windows * state
    if shared := _shared_bytes(recipe):
        held = max(shared) if settings.activation_checkpointing else sum(shared)
        memory["other segments' summaries and keys"] = settings.standard.context_parallel * held
    if stage == 3:  # what lies outside the blocks and two blocks, each with its gradient
        memory["gathered weights"] = 2 * (whole - sum(sizes) + 2 * max(sizes))
    return memory


def estimate_traffic(recipe: Recipe[Any]) -> dict[str, float]:
    """Bytes that a rank receives in an update. It sends as many. Weights and gradients are taken to go round a ring."""
    s, model, ranks = recipe.settings, recipe.plan.model, recipe.ranks.world_size
    if ranks == 1 or s.strategy == "deepspeed":
        return {}
    whole, trained = (sum(4 * x.numel() for x in model.parameters() if x.requires_grad or every) for every in (1, 0))
    windows, micro_batches = recipe.row_length // s.seq_length, s.accumulation_steps or 1
    forward, backward = micro_batches * (2 * windows - 1), micro_batches * windows  # passes
    moved = (forward + backward) * whole + backward * trained if s.strategy == "fsdp" else 2 * trained
    traffic = {"weights and gradients" if s.strategy == "fsdp" else "gradients": moved * (ranks - 1) / ranks}
    if shared := _shared_bytes(recipe):
        passes = forward + backward * (1 + s.activation_checkpointing)
        traffic["between segments"] = passes * (s.standard.context_parallel - 1) * sum(shared)
    return traffic


def _shared_bytes(recipe: Recipe[Any]) -> list[int]:
    """For each layer, what a rank gives each of its peers in one pass."""
    s = recipe.settings
    blocks = recipe.plan.model.blocks() if s.standard.context_parallel > 1 else []
    itemsize = 2 if s.precision == "bf16-mixed" else 4
    return [s.rows_per_pass * mixer_of(block).shared_bytes(s.segment_length, itemsize) for block in blocks]
