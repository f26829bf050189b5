"""From a command line to a run's settings, which nothing changes afterwards."""

import contextlib
import json
import sys
import typing
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...models.config import convert
from ...utils.cli import flag
from ...utils.errors import UserError
from ...utils.metrics import last_line
from ...utils.ranks import Ranks
from .parts import S
from .recipe import Recipe
from .run_folder import read_record
from .settings import TrainSettings

_BATCH = ("global_batch_size", "micro_batch_size", "accumulation_steps")
_OF_ONE_COMMAND = {"output_dir", "dry_run", "profile", "overwrite_cache", "device", "local_rank"}  # not from run.json


def resolve(recipe: type[Recipe[S]], given: Mapping[str, Any], ranks: Ranks) -> tuple[S, Ranks]:
    """Flags and what they imply win over a resumed run's own settings, and those over the preset.

    The ranks that are returned differ from those given if the recipe is to start processes of its own.
    """
    preset = given.get("preset", "paper" if given.keys() & set(recipe.model_flags) else "demo")
    if preset not in recipe.presets:
        raise UserError(f"--preset must be {' or '.join(recipe.presets)}, not {preset!r}")
    asked = recipe.settings_class(**{**recipe.presets[preset], "preset": preset, **given})
    asked = replace(asked, output_dir=(asked.output_dir or Path("runs") / f"{recipe.name}-{preset}").expanduser())
    s = recipe.adjust(_fit_offload(asked, given), given.keys())
    s.check()

    record = read_record(s.folder)
    resumed = record is not None and record["script"] == recipe.name
    chosen = {*given, *(name for name, value in vars(asked).items() if getattr(s, name) != value)}
    rest = _recorded(s, record["settings"]) if record and resumed else recipe.fresh_defaults(s)
    if (
        record
        and s.max_steps is None
        and "data" in given
        and last_line(s.folder)[0].get("step") == record["total_steps"]
    ):
        rest.pop("max_steps", None)  # a trial's command, repeated without its limit, asks for the rest of the data
    s = _fit_offload(replace(s, **{name: value for name, value in rest.items() if name not in chosen}), given)
    s.check()
    for name, need in recipe.idle_flags(s).items():
        if name in given and recipe.refuses_idle_flags:
            raise UserError(f"{flag(name)} has no effect without {need}; give that too, or leave it out")
        if name in given and ranks.is_main:
            print(f"warning: {flag(name)} has no effect without {need}", file=sys.stderr)

    nodes, per_node = (None if ranks.launched else recipe.processes(s)) or (1, 1)
    if nodes * per_node > 1:
        ranks = Ranks(world_size=nodes * per_node, local_size=per_node)
    if s.device_kind == "cuda" and not torch.cuda.is_available() and not s.dry_run:
        raise UserError("--device cuda: torch sees no GPU here; use --device cpu")
    precision = s.precision or ("bf16-mixed" if s.device_kind == "cuda" else "fp32")
    batch: Any = dict(zip(_BATCH, _batch_shape(recipe, s, given, ranks.world_size, resumed), strict=True))
    return replace(s, device=s.device_kind, precision=precision, **batch), ranks


def _fit_offload(s: S, given: Collection[str]) -> S:
    """An offload that was not asked for goes with its engine."""
    return replace(s, offload=s.offload and (s.shards_optimizer or "offload" in given))


def _recorded(s: TrainSettings, recorded: Mapping[str, Any]) -> dict[str, Any]:
    recorded = {"keep_repeats": True, **recorded}  # as every run did before there was a choice
    hints, values = typing.get_type_hints(type(s)), {}
    for name in recorded.keys() & vars(s).keys() - _OF_ONE_COMMAND:
        if recorded[name] != json.loads(json.dumps(getattr(s, name), default=str)):
            with contextlib.suppress(ValueError, TypeError):  # a type that JSON lacks; the run will name the flag
                values[name] = convert(name, recorded[name], hints[name])
    return values


def _batch_shape(
    recipe: type[Recipe[Any]], settings: TrainSettings, given: Collection[str], ranks: int, resumed: bool
) -> tuple[int, int, int]:
    rows, micro, accumulation = (getattr(settings, field) for field in _BATCH)
    rows_flag, micro_flag, accumulation_flag = (_spell(field, recipe.aliases) for field in _BATCH)
    fixed = {field for field in _BATCH if field in given and getattr(settings, field) is not None}
    if "global_batch_size" not in fixed and (rows is None or (fixed and recipe.batch_follows_ranks)):
        product = (micro or rows or 1) * (accumulation or 1) * ranks
        rows, fixed = (rows, set()) if resumed and product != rows else (product, fixed)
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
