"""From resolved settings to a recipe that is ready to train: its model, its data, its parts and its length."""

import dataclasses
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from ...models.errors import ModelError
from ...models.formats.checkpoint import list_checkpoints
from ...models.hybrid import Hybrid
from ...utils.errors import UserError
from ...utils.flags import declarations, flag
from ...utils.inference import keep_chat_template, name_special_tokens
from ...utils.run_record import FORMAT_VERSION, UNKNOWN, Record, digest, read_record
from ...utils.user_code import find_sources
from ..config.settings import StateSettings, TrainSettings
from .branch import find_origin, find_trunk
from .identity import as_json, changed_settings, incidental_settings
from .memory import require_room
from .parts import Part, Rows
from .profiling import Profile
from .provenance import describe_software
from .recipe import Recipe
from .removed_hooks import refuse_removed_hooks
from .resolve import Resolved
from .resumed_model import plan_from_checkpoint


class Setup(NamedTuple):
    record: Record  # what this command would write to run.json, if the folder were empty
    sources: dict[str, bytes]  # the user's code
    shortfall: str | None  # a warning, if the data cuts the run short


def set_up(recipe: Recipe[Any], resolved: Resolved[Any]) -> Setup:
    """Runs on every rank, before the process group exists."""
    s = recipe.settings
    origin = find_origin(s, recipe.name, "branch_from" in resolved.given)
    start = _choose_plan(recipe, resolved.given)
    check_plan(recipe)
    if recipe.device.type != "meta":  # a run that is only planned here may be meant for another machine
        require_room(recipe.plan, s, recipe.ranks, recipe.device)
    # Read now, since loading the data can take long enough for the user to edit a file.
    find_sources(s.import_, _definitions(recipe), refuse_edited=True)
    recipe.load_data()
    fitted = fit_settings(recipe, resolved, origin)

    parts = recipe.choose_parts()
    refuse_removed_hooks(*map(type, parts.all()))
    if s.profile:
        parts = parts._replace(reports=[*parts.reports, Profile(s.folder, recipe.ranks, recipe.device)])
    recipe.parts = parts
    if parts.carry.needs_same_text and type(parts.rows).continues is Rows.continues:
        recipe.say(f"warning: no row of {type(parts.rows).__name__} continues another, so each starts from zero")
    recipe.total_steps, shortfall = _count_steps(recipe)
    fitted |= fit_warmup(recipe, resolved, recipe.total_steps)
    s.seal()
    if recipe.fine_tunes and fitted:
        shown = " ".join(f"{flag(name)} {value}" for name, value in fitted.items())
        recipe.say(f"The model is already trained, so these defaults apply: {shown}")

    model = recipe.plan.model
    name_special_tokens(model, recipe.tokenizer, None if recipe.plan.pretrained else recipe.typical_data())
    model.tokenizer_files = recipe.tokenizer.files()
    keep_chat_template(model, recipe.tokenizer, s.chat_template, getattr(recipe, "train_data", None))
    sources = find_sources(s.import_, _definitions(recipe, *parts.all()))
    return Setup(_describe(recipe, start, origin, sources), sources, shortfall)


def check_plan(recipe: Recipe[Any]) -> None:
    if recipe.settings.context_parallel > 1:
        try:
            recipe.plan.model.check_split()
        except ModelError as error:
            raise UserError(f"--context-parallel: {error}") from error
    recipe.check_model()


def _choose_plan(recipe: Recipe[Any], given: Collection[str]) -> str | None:
    """Settle `recipe.plan`, and return the digest of the weights that the run started from.

    A run that has a checkpoint needs its starting model no more. If that is gone, or if the command does not name it
    and it has since been replaced, the model is planned from the checkpoint.
    """
    s, record = recipe.settings, read_record(recipe.settings.folder)
    checkpoints: list[Path] = list_checkpoints(s.folder)
    if not checkpoints and s.branch_from and not record:
        trunk = find_trunk(s.branch_from, recipe.name)
        record, checkpoints = trunk.record, [trunk.checkpoint]
    if not record or not checkpoints or record["script"] != recipe.name:
        return recipe.plan.digest()

    naming = {"model", "set", "from_scratch", *recipe.model_flags}
    if changed_settings(record, s).keys() & (naming | _scripts_own_flags(s)):
        return recipe.plan.digest()  # the command may well describe another model, which must be found or refused

    try:
        start, error = recipe.plan.digest(), None
    except (ModelError, UserError) as missing:
        start, error = None, missing
    is_replaced = record["start"] not in (start, UNKNOWN) and not naming & {*given}
    if (error or is_replaced) and (plan := plan_from_checkpoint(record, checkpoints)):
        recipe.plan = plan
        return record["start"]  # type: ignore[no-any-return]
    if error:
        raise error
    return start


def _scripts_own_flags(s: TrainSettings) -> set[str]:
    """Those that the script has added, and that a resume may not change. Any of them might shape the model."""
    shared = declarations(StateSettings)
    return {name for name, own in declarations(type(s)).items() if name not in shared and not own.may_change}


def fit_settings(recipe: Recipe[Any], resolved: Resolved[Any], origin: dict[str, Any] | None) -> dict[str, Any]:
    """Apply the defaults that depend on the model and the data, and return them. Turn a budget into updates."""
    s = recipe.settings
    fitted = {name: x for name, x in recipe.fitted_defaults(resolved.decided).items() if name not in resolved.decided}
    if rows := fitted.get("global_batch_size"):  # every rank needs a row
        readers = recipe.ranks.world_size // s.context_parallel
        share = -(-rows // readers)
        fitted["global_batch_size"], s.micro_batch_size = share * readers, math.gcd(share, s.rows_per_pass)
        s.accumulation_steps = share // s.micro_batch_size
    for name, value in fitted.items():
        setattr(s, name, value)
    tokens = round(s.max_flops / recipe.plan.flops_per_token(s.seq_length)) if s.max_flops else s.max_tokens
    if tokens is not None:  # a trunk's tokens count
        step, spent = (origin["step"], origin["tokens"]) if origin else (0, 0)
        s.max_steps = max(1, step - (spent - tokens) // (s.rows_per_step * s.row_length))
    return fitted


def fit_warmup(recipe: Recipe[Any], resolved: Resolved[Any], total_steps: int) -> dict[str, Any]:
    """Fine-tuning is often short, and a demo's warm-up would take all of it."""
    s, fitting = recipe.settings, total_steps // 10
    if not recipe.fine_tunes or s.preset != "demo" or "warmup_steps" in resolved.decided or s.warmup_steps <= fitting:
        return {}
    s.warmup_steps = fitting
    return {"warmup_steps": fitting}


def _count_steps(recipe: Recipe[Any]) -> tuple[int, str | None]:
    """The run's length, and a warning if the data cuts it short."""
    s, planned, available = recipe.settings, recipe.planned_steps(), recipe.parts.rows.available_steps()
    if available == 0:
        raise UserError(
            f"the training data is too short for one update of {s.rows_per_step} rows of {s.row_length} "
            "tokens; give more --data, or lower --global-batch-size or --seq-length"
        )
    if planned and available and available < planned:
        return available, f"warning: the data runs out after {available} of the {planned} steps asked for"
    if steps := planned or available:
        return steps, None
    raise UserError("this run has no natural end; give --max-steps")


def _definitions(recipe: Recipe[Any], *parts: Part) -> list[Any]:
    """The classes and functions that decide what this run computes. `find_sources` keeps those that are the user's."""
    model = recipe.plan.model
    objects = [recipe, recipe.settings, *parts, getattr(recipe, "task", recipe), *model.modules()]
    builders = model.builders() if isinstance(model, Hybrid) else []
    return list(dict.fromkeys([*(base for item in objects for base in type(item).__mro__), *builders]))


def _describe(recipe: Recipe[Any], start: str | None, origin: Any, sources: dict[str, bytes]) -> Record:
    model, parameters = recipe.plan.model, dict(recipe.plan.model.named_parameters())
    record: Record = as_json(
        {
            "format": FORMAT_VERSION,
            "script": recipe.name,
            "settings": dataclasses.asdict(recipe.settings),
            "incidental": incidental_settings(type(recipe.settings)),
            "model": {"family": model.family, **dataclasses.asdict(model.config)},
            "start": start,
            "trunk": origin,
            "data": {"tokenizer": recipe.tokenizer.identity["fingerprint"], **recipe.fingerprints()},
            "has_masks": recipe.has_masks(),
            "code": {name: digest(content) for name, content in sources.items()},
            "total_steps": recipe.total_steps,
            "world_size": recipe.ranks.world_size,
            "parameters": sum(x.numel() for x in parameters.values()),
            "trained_parameters": sum(x.numel() for x in parameters.values() if x.requires_grad),
            "flops_estimated": model.flops_estimated,
            "frozen": [model.stored_name(name) for name, x in parameters.items() if not x.requires_grad],
            **(describe_software() if recipe.ranks.is_main else {}),
        }
    )
    return record
