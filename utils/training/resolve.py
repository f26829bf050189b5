"""From a command line to complete settings: the preset, the batch's shape and the device's defaults."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from ..cli import CommandLine, flag
from ..errors import UserError
from .recipe import Recipe, S
from .run_folder import read_record
from .settings import TrainSettings

_BATCH = ("global_batch_size", "micro_batch_size", "accumulation_steps")


def apply_preset(recipe: type[Recipe[S]], line: CommandLine[S]) -> S:
    implied = "paper" if line.given.keys() & set(recipe.model_flags) else "demo"
    preset = line.given.get("preset", [implied])[0]
    if preset not in recipe.presets:
        raise UserError(f"--preset must be {' or '.join(recipe.presets)}, not {preset!r}")
    settings = line.parse({**recipe.presets[preset], "preset": preset})
    settings = dataclasses.replace(
        settings,
        output_dir=(settings.output_dir or Path("runs") / f"{recipe.name}-{preset}").expanduser(),
        # A preset's offload goes with its engine.
        offload=settings.offload and (settings.shards_optimizer or "offload" in line.given),
    )
    settings = recipe.adjust(settings, line.given.keys())
    settings.check()
    return settings


def fit_to_ranks(recipe: type[Recipe[S]], settings: S, given: Collection[str], world_size: int) -> S:
    device = settings.device_kind
    if device == "cuda" and not torch.cuda.is_available() and not settings.dry_run:
        raise UserError("--device cuda: torch sees no GPU here; use --device cpu")
    rows, micro, accumulation = _batch_shape(recipe, settings, given, world_size)
    return dataclasses.replace(
        settings,
        device=device,
        precision=settings.precision or ("bf16-mixed" if device == "cuda" else "fp32"),
        global_batch_size=rows,
        micro_batch_size=micro,
        accumulation_steps=accumulation,
    )


def _batch_shape(
    recipe: type[Recipe[Any]], settings: TrainSettings, given: Collection[str], ranks: int
) -> tuple[int, int, int]:
    rows, micro, accumulation = (getattr(settings, field) for field in _BATCH)
    rows_flag, micro_flag, accumulation_flag = (_spell(field, recipe.aliases) for field in _BATCH)
    fixed = {field for field in _BATCH if field in given and getattr(settings, field) is not None}
    if "global_batch_size" not in fixed:
        if rows is None or (fixed and recipe.batch_follows_ranks):
            rows = (micro or rows or 1) * (accumulation or 1) * ranks
        if record := read_record(settings.folder):
            kept = record["settings"]["global_batch_size"]
            rows, fixed = kept, fixed if kept == rows else set()
    if rows % ranks:
        raise UserError(f"{rows_flag} {rows} does not divide among {ranks} ranks; change one of the two")
    share = rows // ranks
    if fixed >= {"micro_batch_size", "accumulation_steps"} and micro * accumulation != share:
        parts = f"{micro_flag} {micro} × {accumulation_flag} {accumulation} × {ranks} ranks"
        raise UserError(f"{rows_flag} {rows} is not {parts}; leave one of them out")
    for field, name in (("micro_batch_size", micro_flag), ("accumulation_steps", accumulation_flag)):
        if field in fixed and share % getattr(settings, field):
            raise UserError(
                f"{name} {getattr(settings, field)} does not divide the {share} rows that each rank has "
                f"of {rows_flag} {rows}; change one of the two"
            )
    if "accumulation_steps" in fixed:
        micro = share // accumulation
    else:
        most = min(share, micro or max(1, share // (accumulation or 1)))
        micro = next(size for size in range(most, 0, -1) if share % size == 0)
    return rows, micro, share // micro


def _spell(field: str, aliases: Mapping[str, str]) -> str:
    """A flag with the original's name for it, since the user may have typed either."""
    others = [flag(alias.lstrip("-")) for alias, target in aliases.items() if target.replace("-", "_") == field]
    return flag(field) + (f" ({others[0]})" if others else "")
