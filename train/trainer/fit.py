"""Training as a function, for notebooks and programs."""

import importlib
import os
import signal
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...files import publishing, writing_as
from ...models.base import LanguageModel
from ...models.formats.checkpoint import crc32
from ...models.loading import families, load_model
from ...models.plan import ModelPlan
from ...utils.config_file import read_values
from ...utils.errors import UserError
from ...utils.metrics import read_metrics
from .launch import run
from .model_object import require_same_structure
from .recipe import Recipe


class Run(NamedTuple):
    folder: Path
    model: LanguageModel  # as trained, with any adapters merged
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl; the last is the closing validation

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r}, {self.metrics[-1]})"


def fit(
    model: LanguageModel | str | os.PathLike[str] | None = None,
    data: Any = None,
    *,
    script: str | type[Recipe[Any]] = "lm",
    **settings: Any,
) -> Run:
    """Run `longzoo train SCRIPT`, whose flags are the keyword arguments, or resume it. A mistake raises `ValueError`.

    A model object is left as it is: training starts from a copy, which is saved as `start` in `output_dir`. Its frozen
    weights stay frozen. An object that differs from its config in another way, as by a replaced module, is refused.
    """
    recipe = _find_recipe(script) if isinstance(script, str) else script
    named = {"model": None if isinstance(model, torch.nn.Module) else model, "data": data}
    values = {key: value for key, value in named.items() if value is not None} | settings
    given = read_values(recipe.settings_class, values, recipe.aliases)
    if isinstance(model, torch.nn.Module):
        if "output_dir" not in given or not isinstance(model, LanguageModel):
            raise UserError("to train from a model object, give one of longzoo's own, and an output_dir for its copy")
        given |= _settings_of_object(model, given)
    with ExitStack() as restore, writing_as("train"), torch.random.fork_rng([]), torch.enable_grad():
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        for name in ("SIGTERM", "SIGUSR1") if threading.current_thread() is threading.main_thread() else ():
            restore.callback(signal.signal, getattr(signal, name), signal.getsignal(getattr(signal, name)))
        try:
            folder = run(recipe, given)
        except SystemExit:
            raise KeyboardInterrupt("the run was stopped and saved; the same call resumes it") from None
    return Run(folder, load_model(folder), read_metrics(folder))


def _find_recipe(script: str) -> type[Recipe[Any]]:
    name, scripts = script.replace("-", "_"), sorted(file.stem for file in Path(__file__).parents[1].glob("[!_]*.py"))
    scripts.remove("distill")  # which is several runs, and so a command only
    if name not in scripts:
        raise UserError(f"there is no training script {script!r}; choose from {', '.join(scripts)}")
    found = vars(importlib.import_module(f"..{name}", __package__)).values()
    return next(item for item in found if isinstance(item, type) and getattr(item, "name", None) == name)


def _settings_of_object(model: LanguageModel, given: dict[str, Any]) -> dict[str, Any]:
    """Save the object, and return the settings that make a run start from just that."""
    model.require_wide("trained")
    family = families().get(getattr(model, "family", ""))
    if family is None:
        raise UserError(f"{type(model).__name__} needs a `family` of its own, so that its runs can be loaded")
    require_same_structure(model, ModelPlan(family, model.config).model)
    frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    if given.get("lora_rank") and any(parameter.requires_grad for parameter in model.parameters()):
        frozen = [name.removesuffix(".weight") for name in frozen]  # the whole layer, or its adapter would change it
    start = _save_start(model, given["output_dir"].expanduser() / "start")
    return {"model": str(start), "random_start": not model.pretrained, "freeze": (*given.get("freeze", ()), *frozen)}


def _save_start(model: LanguageModel, folder: Path) -> Path:
    """A folder that is there already must hold this very model, since its run is about to be resumed."""
    if not folder.exists():
        with publishing(folder, folder=True, keep_first=True) as draft:
            model.save_pretrained(draft)
        return folder
    with tempfile.TemporaryDirectory(dir=folder.parent) as draft_name:
        model.save_pretrained(draft_name)
        for file in Path(draft_name).iterdir():
            if not (folder / file.name).is_file() or crc32(file) != crc32(folder / file.name):
                raise UserError(f"{folder} holds another model than this one; choose another output_dir")
    return folder
