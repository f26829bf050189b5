"""Gathering the sources of a run's settings: its flags, --config, an earlier run, the script and the machine."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple

import torch

from ...kernels.runtime.machine import usual_dtype
from ...utils.config_file import read_config, read_values
from ...utils.errors import UserError
from ...utils.flags import declarations, flag, unmet_needs, value_types
from ...utils.metrics import last_line
from ...utils.ranks import Ranks
from ...utils.run_record import Record, is_record, read_record, read_run_file
from ..config.batch import divide_batch
from ..config.merge import Sources, Values, merge
from ..config.settings import BUDGETS, TrainSettings
from .branch import find_trunk
from .identity import as_json
from .recipe import Recipe, S


class Resolved(NamedTuple, Generic[S]):
    settings: S
    ranks: Ranks  # not those of this process, if the script is to start ranks of its own
    given: frozenset[str]  # the fields that the user set
    decided: frozenset[str]  # those, the ones that they imply, and the ones that an earlier run has fixed


def resolve(recipe: type[Recipe[S]], flags: Values, ranks: Ranks) -> Resolved[S]:
    kind = recipe.settings_class
    sources = _given_sources(recipe, flags)
    given = frozenset(sources.file.keys() | sources.flags.keys())

    # What the flags imply is worked out before any earlier run is read, since it can decide the folder.
    asked = kind(**merge(kind, sources._replace(inherited={})))
    adjusted = recipe.adjust(_without_idle_offload(asked, given), given)
    adjusted.check()
    sources = sources._replace(implied={name: x for name, x in vars(adjusted).items() if x != getattr(asked, name)})

    record = read_record(adjusted.folder)
    if record and record["script"] == recipe.name:
        resumed = _settings_of(record, kind, ("all", "resume"))
        is_finished = last_line(adjusted.folder)[0].get("step") == record["total_steps"]
        if is_finished and adjusted.max_steps is None and "data" in given:
            # A trial's command, repeated without its limit, asks for the rest of the data.
            resumed |= dict.fromkeys(BUDGETS)
        sources = sources._replace(resumed=resumed)
        if adjusted.branch_from and not sources.inherited:  # its --set adds to what it once took from its trunk
            sources = sources._replace(inherited={name: resumed[name] for name in ("model", "set") if name in resumed})
    elif not sources.inherited:
        sources = sources._replace(fitted=recipe.fresh_defaults(adjusted))
    s = _without_idle_offload(kind(**merge(kind, sources)), given)
    if "context_parallel" not in given and ranks.world_size % s.context_parallel:
        s = replace(s, context_parallel=1)  # the earlier run's suited other ranks
    s.check()
    if s.data_weights and len(s.data_weights) != len(s.data):
        raise UserError(f"--data-weights has {len(s.data_weights)} numbers, but --data names {len(s.data)} sources")
    _refuse_idle_flags(s, sources)

    ranks = _choose_ranks(recipe, s, ranks)
    if s.device_kind == "cuda" and not torch.cuda.is_available() and not s.dry_run:
        raise UserError("--device cuda: torch sees no GPU here; use --device cpu")
    has_past = bool(sources.resumed or sources.inherited)
    batch: Any = divide_batch(
        s, given, ranks.world_size // s.context_parallel, aliases=recipe.aliases,
        follows_ranks=recipe.batch_follows_ranks, resumed=has_past,
    )  # fmt: skip
    precision = s.precision or _default_precision(s.device_kind)
    decided = frozenset(vars(s) if has_past else merge(kind, sources._replace(preset={}, fitted={})))
    return Resolved(replace(s, device=s.device_kind, precision=precision, **batch), ranks, given, decided)


def _default_precision(device_kind: str) -> Literal["fp32", "bf16-mixed"]:
    """Every visible card is asked, so that a machine's ranks agree. A dry run that sees none assumes a recent one."""
    if device_kind == "cpu":
        return "fp32"
    cards = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return "bf16-mixed" if all(usual_dtype(card) == torch.bfloat16 for card in cards) else "fp32"


def _given_sources(recipe: type[Recipe[Any]], flags: Values) -> Sources:
    """The flags, the file of --config, the run that is repeated or branched from, and the preset that they choose."""
    kind, file, inherited = recipe.settings_class, dict[str, Any](), dict[str, Any]()
    _refuse_both(kind, flags)
    if path := flags.get("config"):
        path = path.expanduser()
        path = path / "run.json" if (path / "run.json").is_file() else path
        if is_record(values := read_config(path)):
            record = read_run_file(path, recipe.name)
            inherited = _settings_of(record, kind, ("all",))
            if record.get("trunk"):
                inherited["branch_from"] = Path(record["trunk"]["checkpoint"])
        else:
            try:
                _refuse_both(kind, file := read_values(kind, values, recipe.aliases))
                if "config" in file:
                    raise UserError("a config file cannot name another")
            except UserError as error:
                raise UserError(f"--config {path}: {error}") from error
    given = {**file, **flags}
    folder = given["output_dir"].expanduser() if given.get("output_dir") else None
    if given.get("branch_from") and not inherited and not (folder and read_record(folder)):
        inherited = _settings_of(find_trunk(given["branch_from"], recipe.name).record, kind, ("all",))

    names_a_model = given.keys() & {*recipe.model_flags}
    preset = given.get("preset", inherited.get("preset", "paper" if names_a_model else "demo"))
    if preset not in recipe.presets:
        raise UserError(f"--preset must be {' or '.join(recipe.presets)}, not {preset!r}")
    suffix = "-branch" if given.get("branch_from") or inherited.get("branch_from") else ""
    defaults = {**recipe.presets[preset], "preset": preset, "output_dir": Path(f"runs/{recipe.name}-{preset}{suffix}")}
    if "output_dir" in given:
        flags = {**flags, "output_dir": folder or defaults["output_dir"]}
    return Sources(preset=defaults, inherited=inherited, file=file, flags=flags)


def _settings_of(record: Record, kind: type, kept_by: tuple[str, ...]) -> dict[str, Any]:
    """An earlier run's settings, with their types."""
    values, types = {}, value_types(kind)
    for name, declared in declarations(kind).items():
        if name not in record["settings"] or declared.kept_by not in kept_by:
            continue
        if hasattr(kind, name) and record["settings"][name] == as_json(getattr(kind, name)):
            values[name] = getattr(kind, name)  # the default, whose type JSON may lack
        else:
            with contextlib.suppress(UserError):  # it is then taken for changed, and the run names the flag
                values[name] = types[name].convert(name, record["settings"][name])
    if values.get("max_tokens") or values.get("max_flops"):
        values.pop("max_steps", None)  # which was worked out from it
    return values


def _refuse_both(kind: type, values: Values) -> None:
    for name, declared in declarations(kind).items():
        for other in declared.excluded:
            if values.get(name) is not None and values.get(other) is not None:
                raise UserError(f"{flag(name)} and {flag(other)} set the same thing; give one of the two")


def _refuse_idle_flags(s: TrainSettings, sources: Sources) -> None:
    """A flag that has no effect is a mistake. But a flag may switch off what a config file has set up."""
    for name, need in unmet_needs(s).items():
        is_left_by_file = sources.file.get(name) not in (None, ()) and need.name not in sources.flags
        if name in sources.flags or is_left_by_file:
            raise UserError(f"{flag(name)} has no effect without {need}; give that too, or leave it out")


def _without_idle_offload(s: S, given: frozenset[str]) -> S:
    """A preset's or an earlier run's --offload goes away with the engine that it was meant for."""
    return replace(s, offload=s.offload and (s.shards_optimizer or "offload" in given))


def _choose_ranks(recipe: type[Recipe[S]], s: S, ranks: Ranks) -> Ranks:
    """A launcher's ranks. Without one, those that the script or --context-parallel asks for."""
    if not ranks.launched:
        nodes, per_node = recipe.processes(s) or (1, 1)
        per_node = s.context_parallel if nodes * per_node == 1 else per_node
        ranks = Ranks(world_size=nodes * per_node, local_size=per_node) if nodes * per_node > 1 else ranks
    if ranks.world_size % s.context_parallel:
        raise UserError(
            f"--context-parallel {s.context_parallel} does not divide the {ranks.world_size} ranks; "
            "change one of the two"
        )
    return ranks
