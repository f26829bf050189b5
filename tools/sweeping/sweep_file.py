"""Reading a sweep's file."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from ...models.errors import ModelError
from ...train.config.merge import Sources, merge
from ...train.config.settings import BUDGETS
from ...train.lm import Settings
from ...utils.config_file import read_config, read_values
from ...utils.errors import UserError
from ...utils.flags import check_limits, setting

# Flags of `train lm` that a sweep's file may not give, and what takes their place.
_SET_BY_THE_SWEEP = {
    "learning_rate": "give learning_rates",
    "seed": "give seeds",
    "output_dir": "give --output-dir to the command",
    "dry_run": "give --dry-run to the command",
    "final_test": "leave it out",
}


@dataclass(frozen=True)
class Grid:
    """The keys of the file beside `settings` and `models`."""

    learning_rates: tuple[float, ...] = setting((1e-3, 3e-3, 1e-2), above=0)
    seeds: tuple[int, ...] = setting((0, 1, 2), at_least=0)
    match: Literal["flops", "parameters", "tokens"] = "flops"


def read_sweep(file: Path, imports: Sequence[Path] = ()) -> tuple[dict[str, dict[str, Any]], Grid]:
    """Each model's flags of `train lm` by its name, the baseline first, and the grid. `imports` go to every model."""
    values = read_config(file, "the sweep")
    with blaming(str(file)):
        known = ["settings", "models", *(field.name for field in fields(Grid))]
        if unknown := [key for key in values if key.replace("-", "_") not in known]:
            raise UserError(f"there is no key {unknown[0]!r}; a sweep has {', '.join(known)}")
        with blaming("settings"):
            shared = _read_flags(values.pop("settings", None))
        shared = merge(Settings, Sources(file={"import_": tuple(imports)}, flags=shared))
        if not isinstance(entries := values.pop("models", None), Mapping) or not entries:
            raise UserError("models must map names to flags, as in `models: {a: {set: {layers: mamba2}}, b: ...}`")
        models: dict[str, dict[str, Any]] = {}
        for name, entry in entries.items():
            with blaming(f"the model {name!r}"):
                own = _read_flags(entry)
                if not name.strip():
                    raise UserError("it needs a name")
                if models and (budgets := [key for key in BUDGETS if key in own]):
                    raise UserError(f"its length is matched to the baseline's; move {budgets[0]} to settings")
            models[name] = merge(Settings, Sources(file=shared, flags=own))
        return models, _read_grid(values)


@contextlib.contextmanager
def blaming(place: str) -> Iterator[None]:
    """Say where a user's mistake is."""
    try:
        yield
    except (UserError, ModelError) as error:
        raise UserError(f"{place}: {error}") from error


def _read_flags(values: Any) -> dict[str, Any]:
    if not isinstance(values, Mapping | None):
        raise UserError(f"it must map flags of `longzoo train lm` to values, and is {values!r:.60}")
    flags = read_values(Settings, values or {}, {})
    if taken := [name for name in flags if name in _SET_BY_THE_SWEEP]:
        raise UserError(f"the sweep sets {taken[0]} for each run; {_SET_BY_THE_SWEEP[taken[0]]}")
    if len(budgets := [name for name in BUDGETS if flags.get(name) is not None]) > 1:
        raise UserError(f"{budgets[0]} and {budgets[1]} set the same thing; give one of the two")
    return flags


def _read_grid(values: Mapping[str, Any]) -> Grid:
    if not isinstance(values.get("seeds", []), list):  # `seeds: 3` could mean three of them, or the seed 3
        raise UserError("seeds must be a list, such as [0, 1, 2]")
    try:
        check_limits(grid := Grid(**read_values(Grid, values, {})))
    except UserError as error:  # it names the key as a flag
        key, _, reason = str(error).partition(" ")
        raise UserError(f"{key.lstrip('-').replace('-', '_')} {reason}") from error
    for name, own in (("learning_rates", grid.learning_rates), ("seeds", grid.seeds)):
        if not own or len({*own}) < len(own):
            raise UserError(f"{name} must list at least one value, and none twice")
    return grid
