"""Where a run's settings come from, and which source wins. Nothing here reads a file or asks the machine."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from ...utils.flags import declarations

Values = Mapping[str, Any]  # field -> value
_NONE: Values = MappingProxyType({})


class Sources(NamedTuple):
    """From the weakest to the strongest. What none of them sets has the default of its declaration."""

    preset: Values = _NONE
    fitted: Values = _NONE  # defaults that depend on the model, the data or the machine
    resumed: Values = _NONE  # of the run that is already in the output folder
    inherited: Values = _NONE  # of the run that this one repeats or branches from
    file: Values = _NONE  # of --config
    flags: Values = _NONE
    implied: Values = _NONE  # what the script derives from the file and the flags


def merge(settings_class: type, sources: Sources) -> dict[str, Any]:
    """Each setting from the strongest source that has it. There are two refinements.

    A flag that `excludes` others clears their weaker values, so --max-tokens replaces a file's `max_steps`.

    The changes of --set add up: an inherited run's, then the file's, then the command line's. The inherited ones are
    dropped if another model is named. A resumed run's are used only if there are no others, since a command that
    leaves one of them out describes another model.
    """
    declared, merged = declarations(settings_class), dict[str, Any]()
    for source in sources:
        merged |= {other: None for name in source if name in declared for other in declared[name].excluded}
        merged |= source
    inherited, file, flags = sources.inherited, sources.file, sources.flags
    if "model" in inherited and inherited["model"] != merged["model"]:  # its changes were meant for its own model
        inherited = {}
        merged["set"] = ()
    if "set" in file or "set" in flags or "set" in sources.implied:
        given = sources.implied.get("set", _joined(file.get("set", ()), flags.get("set", ())))
        merged["set"] = _joined(inherited.get("set", ()), given)
    if "import_" in file and "import_" in flags:
        merged["import_"] = _joined(file["import_"], flags["import_"])
    return merged


def _joined(earlier: Sequence[Any], later: Sequence[Any]) -> tuple[Any, ...]:
    return (*(item for item in earlier if item not in later), *later)
