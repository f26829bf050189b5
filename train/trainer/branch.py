"""--branch-from: a new run that goes on from a checkpoint of another, its trunk."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ...models.base import named_weights
from ...models.formats.checkpoint import MANIFEST, Checkpoint, list_checkpoints
from ...utils.cli import flag
from ...utils.errors import UserError
from .carry import CarryStore
from .checkpoint import open_checkpoint
from .run_folder import changes, read_record, read_run_file

if TYPE_CHECKING:
    from .recipe import Recipe

_ROWS = ("global_batch_size", "seq_length", "bptt_windows")


class Trunk(NamedTuple):
    checkpoint: Path
    record: dict[str, Any]  # its run.json

    @property
    def folder(self) -> Path:
        return self.checkpoint.parent.parent

    @property
    def has_metrics(self) -> bool:
        """Whether the checkpoint still lies in its run's folder."""
        return (self.folder / "metrics.jsonl").is_file() and (read_record(self.folder) or {}).get("id") == self.record[
            "id"
        ]

    def origin(self) -> dict[str, Any]:
        """What the branch's run.json says of it."""
        progress = Checkpoint(self.checkpoint).progress
        return {"id": self.record["id"], "checkpoint": str(self.checkpoint)} | {
            key: progress[key] for key in ("step", "tokens")
        }


def find_trunk(path: Path, script: str) -> Trunk:
    """A run folder stands for its newest checkpoint."""
    checkpoint = [path := path.expanduser().resolve(), *list_checkpoints(path)][-1]
    if not (checkpoint / MANIFEST).is_file():
        others = ", ".join(found.name for found in list_checkpoints(path.parent.parent))
        remedy = f"its run has {others}" if others else "to start from a model's weights alone, use --model"
        raise UserError(f"--branch-from {path} is not a checkpoint or a run that has one; {remedy}")
    records = [file for folder in (checkpoint, checkpoint.parent.parent) if (file := folder / "run.json").is_file()]
    if not records:
        raise UserError(f"--branch-from {path} lacks its run's run.json; put the checkpoint back in its run folder")
    return Trunk(checkpoint, read_run_file(records[0], script))


def open_trunk(trunk: Trunk, recipe: "Recipe[Any]", record: Mapping[str, Any]) -> Checkpoint:
    """The trunk's checkpoint, less what the settings in `record`, the branch's run.json, have outdated."""
    s, model = recipe.settings, recipe.plan.model
    checkpoint = open_checkpoint(trunk.checkpoint, recipe.ranks)
    changed = changes(trunk.record["settings"], record["settings"])
    changed.pop("branch_from", None)
    data = changes(trunk.record["data"], record["data"])
    shapes = {f"model/{model.stored_name(name)}": weight.shape for name, weight in named_weights(model)}
    faults = [flag(name) for name in changed if name.startswith(("lora_", "trainable"))]
    faults += ["the tokenizer"] * ("tokenizer" in data and "none" not in data["tokenizer"])
    faults += ["the model's shapes"] * (shapes != checkpoint.shapes("model/"))
    if faults:
        raise UserError(
            f"a branch cannot change {faults[0]}; leave that out, "
            f"or start a new run from these weights with --model {trunk.checkpoint}"
        )
    step = checkpoint.progress["step"]
    if recipe.total_steps < step + bool(changed.keys() - s.free | changed.keys() & {"decay_steps"}):
        raise UserError(
            f"the trunk has made {step} updates, and a branch counts on from there; give --max-steps above {step}"
        )
    if any(name in changed for name in s.picks_optimizer):
        checkpoint.forget("optimizer/")
        recipe.say("The optimiser differs from the trunk's, so its state starts from zero")
    state = CarryStore(recipe.new_carry, [range(1)]).state().get("carry/0")
    other_rows = "training data" in data or any(name in changed for name in _ROWS)
    if other_rows or checkpoint.shapes("carry/").get("carry/0") != (None if state is None else state.shape):
        checkpoint.forget("carry/", "memory/")
        recipe.say("The rows or the state differ from the trunk's: each row starts from zero, at a new place")
    return checkpoint
