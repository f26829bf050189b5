"""The model of a run that goes on from a checkpoint, when the model that it once started from is gone."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...models.config import build_config
from ...models.errors import ModelError
from ...models.formats.checkpoint import Checkpoint
from ...models.formats.folder import ModelFolder
from ...models.loading import families
from ...models.lora import AdaptedPlan, Adapter
from ...models.plan import ModelPlan
from ...utils.run_record import UNKNOWN, Record


class _ResumedPlan(ModelPlan):
    """It has no weights of its own, since the engine reads them all from the checkpoint."""

    @property
    def pretrained(self) -> bool:
        return True


def plan_from_checkpoint(record: Record, checkpoints: Sequence[Path]) -> ModelPlan | None:
    """From the run's record and the newest of its checkpoints that opens. None if that is not enough to go by."""
    for path in reversed(checkpoints):
        with contextlib.suppress(ModelError):
            return _plan(record, Checkpoint(path), ModelFolder(path))
    return None


def _plan(record: Record, checkpoint: Checkpoint, folder: ModelFolder) -> ModelPlan | None:
    values = dict(record["model"])
    if (family := families().get(values.pop("family"))) is None:
        return None
    config = build_config(family.config_class, values)
    if any(name != adapter.weight for name, adapter in checkpoint.adapters.items()):  # the frozen head is still tied
        ties: Any = {field.name: True for field in dataclasses.fields(config) if field.name.startswith("tie_")}
        config = dataclasses.replace(config, **ties)
    plan: ModelPlan = _ResumedPlan(family, config)
    plan.model.tokenizer_files, plan.model.generation_config = folder.tokenizer_files, folder.generation_config
    if checkpoint.adapters:
        shapes = checkpoint.shapes("model/")
        layers = {plan.model.stored_name(f"{name}.weight"): name for name, _ in plan.model.named_modules()}
        adapters = {
            layers[name]: Adapter(shapes[f"model/{adapter.A}"][-2], adapter.scale)
            for name, adapter in checkpoint.adapters.items()
        }
        plan = AdaptedPlan(plan, adapters)
    if record["frozen"] != UNKNOWN:
        for name, parameter in plan.model.named_parameters():
            parameter.requires_grad_(plan.model.stored_name(name) not in record["frozen"])
    trained = sum(parameter.numel() for parameter in plan.model.parameters() if parameter.requires_grad)
    return plan if trained == record.get("trained_parameters", trained) else None
