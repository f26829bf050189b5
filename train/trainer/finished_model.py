"""Telling whether a finished run's model was changed, where the folder's ledger cannot."""

from pathlib import Path

import torch

from ...files import has_whole_digest
from ...models.base import named_weights
from ...models.errors import ModelError
from ...models.formats.checkpoint import list_checkpoints, step_of
from ...models.formats.json_file import read_json
from ...models.loading import plan_model
from ...models.plan import ModelPlan


def refuse_changed_model(run: Path) -> None:
    """Call this before claiming the run's files.

    A copied run may have no ledger, and a ledger of release 0.1.0 covers only a model's first 16 MiB. But a run ends by
    saving the weights of its last checkpoint as its model, so a model that equals no checkpoint has been changed.
    """
    file, checkpoints = run / "model.safetensors", list_checkpoints(run)
    if not file.is_file() or not checkpoints or has_whole_digest(file):
        return
    try:
        if step_of(checkpoints[-1]) != read_json(run / "run.json").get("total_steps"):
            return  # the run is being extended, and the model's checkpoint may have been pruned
        model = plan_model(file)
        is_unchanged = any(_have_equal_weights(model, plan_model(folder)) for folder in reversed(checkpoints))
    except (ModelError, FileNotFoundError):  # something is damaged, so there is nothing to compare
        return
    if not is_unchanged:
        raise FileExistsError(
            f"{file} has been changed since this run wrote it, so it is not replaced; "
            "move it away or choose another output"
        )


def _have_equal_weights(one: ModelPlan, other: ModelPlan) -> bool:
    """Reads one weight at a time. Rounding is allowed for, since an adapter may have been merged on another device."""
    shapes = [{name: weight.shape for name, weight in named_weights(plan.model)} for plan in (one, other)]
    return shapes[0] == shapes[1] and all(
        torch.allclose(one.weight(name), other.weight(name), rtol=1e-6, atol=1e-7, equal_nan=True) for name in shapes[0]
    )
