"""Names that the trainer once called. A script that still defines one is refused, since it would now be ignored."""

from ...utils.errors import UserError
from ..config.settings import TrainSettings
from .parts import Objective, Part, Rows
from .recipe import Recipe

_IN_THE_LOOP = "the loop now owns windows and backward passes, so put the whole objective in `loss`"
_DECLARED = "declare that on the flag itself, with `longzoo.utils.flags.setting`"


def _moved_to(part: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), f"write it in a subclass of `{part}`, and return that from `choose_parts`")


_REMOVED: dict[type, dict[str, str]] = {
    Recipe: {
        **_moved_to("Rows", "workers continues milestone available_steps"),
        **_moved_to("Carry", "new_carry carry_in"),
        **_moved_to("Validation", "evaluate held_out"),
        **_moved_to("Part", "outputs before_update after_update finish prepare_parts"),
        **dict.fromkeys(["count", "backward_passes", "backpropagate"], _IN_THE_LOOP),
        **dict.fromkeys(["idle_flags", "refuses_idle_flags"], _DECLARED),
    },
    Part: {"prepare": "parts are now made after the data is loaded, so do that work in `__init__`"},
    Rows: dict.fromkeys(["planned_steps", "fingerprints", "typical_data"], "write it in your `Recipe`"),
    Objective: dict.fromkeys(["count", "backward_passes", "backpropagate", "windows"], _IN_THE_LOOP),
    TrainSettings: dict.fromkeys(["free", "own", "picks_optimizer", "sections"], _DECLARED),
}


def refuse_removed_hooks(*classes: type) -> None:
    for kind in classes:
        remedies = {
            name: how for base, names in _REMOVED.items() if issubclass(kind, base) for name, how in names.items()
        }
        for name in remedies.keys() - getattr(kind, "__dataclass_fields__", {}).keys():
            if hasattr(kind, name):
                raise UserError(f"{kind.__name__}.{name} is no longer used: {remedies[name]}. See CHANGELOG.md")
