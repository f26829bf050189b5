"""From a command line to a run's settings, which nothing changes afterwards."""

import contextlib
import json
import sys
import typing
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...models.config import convert
from ...utils.cli import flag
from ...utils.config_file import read_config, read_values
from ...utils.errors import UserError
from ...utils.metrics import last_line
from ...utils.ranks import Ranks
from .branch import find_trunk
from .parts import S
from .recipe import Recipe
from .run_folder import is_record, read_record, read_run_file
from .settings import TrainSettings

_BATCH = ("global_batch_size", "micro_batch_size", "accumulation_steps")
_BUDGET = ("max_steps", "max_tokens")
# Never taken from a run.json.
_OF_ONE_COMMAND = {"output_dir", "dry_run", "profile", "config", "overwrite_cache", "device", "local_rank"}


def resolve(recipe: type[Recipe[S]], flags: Mapping[str, Any], ranks: Ranks) -> tuple[S, Ranks]:
    """From the strongest: flags, --config, what those imply, the run that is repeated, branched or resumed, the preset.

    The ranks that are returned differ from those given if the recipe is to start processes of its own.
    """
    given, inherited = _read_config(recipe, flags)
    shadowed = recipe.settings_class.shadowed()
    branches = "branch_from" not in shadowed and (given.get("branch_from") or inherited.get("branch_from"))
    if branches and not inherited and not (given.get("output_dir") and read_record(given["output_dir"].expanduser())):
        inherited = _heritage(recipe, find_trunk(given["branch_from"], recipe.name).record)
    preset = given.get("preset", inherited.get("preset", "paper" if given.keys() & {*recipe.model_flags} else "demo"))
    if preset not in recipe.presets:
        raise UserError(f"--preset must be {' or '.join(recipe.presets)}, not {preset!r}")
    asked = recipe.settings_class(**{**recipe.presets[preset], "preset": preset, **given})
    usual = Path("runs") / f"{recipe.name}-{preset}{'-branch' * bool(branches)}"
    asked = replace(asked, output_dir=(asked.output_dir or usual).expanduser())
    s = recipe.adjust(_fit_offload(asked, given), given.keys())
    s.check()

    record = read_record(s.folder)
    recorded = {**(record["settings"] if record and record["script"] == recipe.name else {}), **inherited}
    chosen = {*given, *(name for name, value in vars(asked).items() if getattr(s, name) != value)}
    rest = _typed(s, recorded) if recorded else recipe.fresh_defaults(s)
    if "context_parallel" not in shadowed and ranks.world_size % rest.get("context_parallel", 1):
        del rest["context_parallel"]  # it suited other ranks
    budget = {*_BUDGET} - {*shadowed}
    finished = record and last_line(s.folder)[0].get("step") == record["total_steps"]
    # A trial's command, repeated without its limit, asks for the rest of the data.
    if chosen & budget or (finished and s.max_steps is None and "data" in given and not inherited):
        rest |= dict.fromkeys(budget)
    if "set" in given and (branches or inherited) and given.get("model", recorded["model"]) == recorded["model"]:
        s = replace(s, set=_joined(recorded["set"], vars(s)["set"]))  # type: ignore[call-arg]
    elif "model" in given and inherited and given["model"] != recorded["model"]:
        rest.pop("set", None)  # they were changes to another model
    s = _fit_offload(replace(s, **{name: value for name, value in rest.items() if name not in chosen}), given)
    s.check()
    if (weights := s.standard.data_weights) and len(weights) != len(s.data):
        raise UserError(f"--data-weights has {len(weights)} numbers, but --data names {len(s.data)} sources")
    for name, need in recipe.idle_flags(s).items():
        # A flag may switch off what a config file has set up.
        if name in flags or (given.get(name) not in (None, ()) and need.split()[0] not in map(flag, flags)):
            if recipe.refuses_idle_flags:
                raise UserError(f"{flag(name)} has no effect without {need}; give that too, or leave it out")
            if ranks.is_main:
                print(f"warning: {flag(name)} has no effect without {need}", file=sys.stderr)

    nodes, per_node = (None if ranks.launched else recipe.processes(s)) or (1, 1)
    sharing = s.standard.context_parallel
    if nodes * per_node == 1 and not ranks.launched:
        per_node = sharing
    if nodes * per_node > 1:
        ranks = Ranks(world_size=nodes * per_node, local_size=per_node)
    if ranks.world_size % sharing:
        raise UserError(
            f"--context-parallel {sharing} does not divide the {ranks.world_size} ranks; change one of the two"
        )
    if s.device_kind == "cuda" and not torch.cuda.is_available() and not s.dry_run:
        raise UserError("--device cuda: torch sees no GPU here; use --device cpu")
    precision = s.precision or ("bf16-mixed" if s.device_kind == "cuda" else "fp32")
    batch: Any = dict(
        zip(_BATCH, _batch_shape(recipe, s, given, ranks.world_size // sharing, bool(recorded)), strict=True)
    )
    return replace(s, device=s.device_kind, precision=precision, **batch), ranks


def _read_config(recipe: type[Recipe[Any]], flags: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The flags together with the settings of --config; and, apart from them, those of a run.json that it names."""
    shadowed = recipe.settings_class.shadowed()
    if "max_tokens" not in shadowed and all(flags.get(name) for name in _BUDGET):
        raise UserError("--max-steps and --max-tokens both set the run's length; give one of the two")
    if "config" in shadowed or not flags.get("config"):
        return dict(flags), {}
    file = flags["config"].expanduser()
    if is_record(values := read_config(file := file / "run.json" if (file / "run.json").is_file() else file)):
        record = read_run_file(file, recipe.name)
        trunk = {"branch_from": record["trunk"]["checkpoint"]} if record.get("trunk") else {}
        return dict(flags), _heritage(recipe, record) | trunk
    try:
        if "config" in (own := read_values(recipe.settings_class, values, recipe.aliases)):
            raise UserError("a config file cannot name another")
        _read_config(recipe, own)
    except UserError as error:
        raise UserError(f"--config {file}: {error}") from error
    if flags.keys() & {*_BUDGET}:
        own = {name: value for name, value in own.items() if name not in _BUDGET}
    both = {"set": _joined(own["set"], flags["set"])} if "set" in own.keys() & flags.keys() else {}
    return {**own, **flags, **both}, {}


def _heritage(recipe: type[Recipe[Any]], record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record["settings"].items() if name not in recipe.settings_class.own}


def _joined(earlier: Sequence[str], later: Sequence[str]) -> tuple[str, ...]:
    return (*(change for change in earlier if change not in later), *later)


def _fit_offload(s: S, given: Collection[str]) -> S:
    """An offload that was not asked for goes with its engine."""
    return replace(s, offload=s.offload and (s.shards_optimizer or "offload" in given))


def _typed(s: TrainSettings, recorded: Mapping[str, Any]) -> dict[str, Any]:
    hints, values = typing.get_type_hints(type(s)), {}
    for name in recorded.keys() & vars(s).keys() - (_OF_ONE_COMMAND - {*s.shadowed()}):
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
    readers = f"{ranks} ranks" if settings.standard.context_parallel == 1 else f"{ranks} groups of ranks"
    if rows % ranks:
        raise UserError(f"{rows_flag} {rows} does not divide among {readers}; change one of the two")
    share = rows // ranks
    if fixed >= {"micro_batch_size", "accumulation_steps"} and micro * accumulation != share:
        parts = f"{micro_flag} {micro} × {accumulation_flag} {accumulation} × {readers}"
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
