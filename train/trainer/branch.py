"""--branch-from: a new run that goes on from a checkpoint of another, its trunk."""

from pathlib import Path
from typing import Any, NamedTuple

from ...models.base import LanguageModel, named_weights
from ...models.formats.checkpoint import MANIFEST, Checkpoint, list_checkpoints
from ...utils.errors import UserError
from ...utils.flags import declarations, flag
from ...utils.ranks import Ranks
from ...utils.run_record import UNKNOWN, Record, digest, read_record, read_run_file
from ..config.settings import TrainSettings
from .carry_store import CarryStore
from .checkpoint_files import open_checkpoint
from .identity import changed_settings, changes, experiment, has_another_start
from .parts import Carry


class Trunk(NamedTuple):
    checkpoint: Path
    record: Record

    @property
    def folder(self) -> Path:
        return self.checkpoint.parent.parent

    @property
    def has_metrics(self) -> bool:
        """Whether the checkpoint still lies in its run's folder."""
        beside = read_record(self.folder) if (self.folder / "metrics.jsonl").is_file() else None
        return beside is not None and beside["id"] == self.record["id"]

    def origin(self) -> dict[str, Any]:
        """What the branch's run.json says of its trunk. Trunks that differ in their seed alone are one `experiment`."""
        progress = Checkpoint(self.checkpoint).progress
        return {
            "id": self.record["id"],
            "experiment": digest(experiment(self.record)),
            "checkpoint": str(self.checkpoint),
            "step": progress["step"],
            "tokens": progress["tokens"],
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


def find_origin(s: TrainSettings, script: str, is_named: bool) -> dict[str, Any] | None:
    """Where a branch leaves its trunk. That stays as it was at first, though the trunk may have gone on or be gone."""
    if s.branch_from is None:
        return None
    if (record := read_record(s.folder)) is None:
        return find_trunk(s.branch_from, script).origin()
    origin = record.get("trunk")
    is_there = is_named and ((s.branch_from.expanduser() / "run.json").is_file())
    if not origin or (is_there and read_run_file(s.branch_from.expanduser() / "run.json")["id"] != origin["id"]):
        raise UserError(f"{s.folder} holds a run that is not this branch; give it an --output-dir of its own")
    return dict(origin)


def open_trunk(
    trunk: Trunk, record: Record, s: TrainSettings, model: LanguageModel, carry: Carry, ranks: Ranks
) -> Checkpoint:
    """The trunk's checkpoint, less what the branch's settings have outdated. `record` is the branch's."""
    if record["trunk"]["id"] != trunk.record["id"]:
        raise UserError(
            f"{trunk.checkpoint} is no longer of the run that this one branched from; choose another --output-dir"
        )
    checkpoint = open_checkpoint(trunk.checkpoint, ranks)
    declared, changed = declarations(type(s)), changed_settings(trunk.record, s)
    changed.pop("branch_from", None)
    effects = {declared[name].on_branch for name in changed}
    data = changes(trunk.record["data"], record["data"])
    shapes = {f"model/{model.stored_name(name)}": weight.shape for name, weight in named_weights(model)}

    refused = [flag(name) for name in changed if declared[name].on_branch == "refused"]
    if "tokenizer" in data and "none" not in data["tokenizer"]:
        refused.append("the tokenizer")
    if shapes != checkpoint.shapes("model/"):
        refused.append("the model's shapes")
    if has_another_start(trunk.record, record, changed):
        refused.append("the weights that its trunk started from")
    if trunk.record["frozen"] not in (UNKNOWN, record["frozen"]):
        refused.append("which parameters are frozen")
    if refused:
        raise UserError(
            f"a branch cannot change {refused[0]}; leave that out, "
            f"or start a new run from these weights with --model {trunk.checkpoint}"
        )
    step = checkpoint.progress["step"]
    trains_differently = any(not declared[name].may_change or name == "decay_steps" for name in changed)
    if record["total_steps"] < step + trains_differently:
        raise UserError(
            f"the trunk has made {step} updates, and a branch counts on from there; give --max-steps above {step}"
        )

    if "new optimizer" in effects:
        checkpoint.forget("optimizer/")
        ranks.say("The optimiser differs from the trunk's, so its state starts from zero")
    state = CarryStore(carry.new_carry, [range(1)]).state().get("carry/0")
    is_same_state = checkpoint.shapes("carry/").get("carry/0") == (None if state is None else state.shape)
    if "new rows" in effects or "training data" in data or not is_same_state:
        checkpoint.forget("carry/", "memory/")
        ranks.say("The rows or the state differ from the trunk's: each row starts from zero, at a new place")
    return checkpoint
