"""A run from its command line to its saved model."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ...kernels.runtime import default_backend
from ...models.loading import load_model
from ...utils.cli import script
from ...utils.command_line import read_flags
from ...utils.errors import UserError
from ...utils.extras import require
from ...utils.plots import plot_files
from ...utils.ranks import Ranks
from .branch import find_trunk, open_trunk
from .checkpoints import newest_checkpoint
from .dry_run import describe_model, describe_plan, describe_ranks
from .loop import Loop
from .preparation import Setup, check_plan, set_up
from .processes import deterministic_algorithms, start_ranks, stop_signals
from .recipe import Recipe
from .removed_hooks import refuse_removed_hooks
from .resolve import resolve
from .run_folder import (
    claim_outputs,
    continue_record,
    keep_code,
    lock_folder,
    refuse_lesser_model,
    refuse_other_contents,
    write_record,
)
from .scores import describe_result

_BACKENDS = {"cpu": "cpu (native kernels)", "triton": "triton", "reference": "reference (plain PyTorch, slow)"}


@script
def train(recipe_class: type[Recipe[Any]], argv: Sequence[str] | None = None) -> None:
    """Start the run that the command line describes, or resume it."""
    given = read_flags(recipe_class.settings_class, argv, recipe_class.aliases, recipe_class.presets.get("demo"))
    run(recipe_class, given, sys.argv[1:] if argv is None else argv)


def run(recipe_class: type[Recipe[Any]], flags: Mapping[str, Any], argv: Sequence[str] | None = None) -> Path:
    """`train` from the flags' values; returns the run's folder. Only a command, which has `argv`, starts processes."""
    refuse_removed_hooks(recipe_class, recipe_class.settings_class)
    with Ranks.detect().starting(meet=not flags.get("dry_run")) as launched:
        resolved = resolve(recipe_class, flags, launched)
        s, ranks = resolved.settings, resolved.ranks
        folder: Path = s.folder
        if argv is None and (s.dry_run or ranks != launched):
            raise UserError("a dry run, and a run that starts its own ranks, need the command line")
        if s.dry_run:
            recipe = recipe_class(s, ranks, torch.device("meta"))
            ranks.say(f"{recipe.name}, preset {s.preset}\n{describe_plan(recipe, resolved)}")
            return folder
        if argv is not None and ranks != launched:
            if s.context_parallel > 1 and not (folder / "checkpoints").is_dir():  # refuse once, and not on each rank
                check_plan(recipe_class(s, ranks, torch.device("meta")))
            start_ranks(recipe_class, argv, ranks)
            return folder
        if s.wandb:
            require("wandb")
        if s.tensorboard:
            require("tensorboard")
        recipe = recipe_class(s, ranks, ranks.claim_device(s.device, s.threads))
        ranks.say(f"{recipe.name}, preset {s.preset}, in {folder}")
        if "TORCHELASTIC_RUN_ID" in os.environ and torch.__version__ < "2.12":
            ranks.say("warning: before torch 2.12, torchrun gives a run only 30 seconds to save after a signal")
        setup = set_up(recipe, resolved)
    with contextlib.ExitStack() as held:
        with (
            stop_signals(ranks.launched) as stop_requested,
            deterministic_algorithms() if s.deterministic else contextlib.nullcontext(),
            ranks.connect(recipe.device, always=s.strategy != "ddp"),
        ):
            ranks.on_main(lambda: held.enter_context(lock_folder(folder)))
            ranks.require_shared(folder)
            finished = _train(recipe, setup, stop_requested)
        if not finished:
            raise SystemExit(0)  # a caller must not go on as though training were over
        if ranks.is_main:
            _report(recipe, setup.shortfall)
    return folder


def _train(recipe: Recipe[Any], setup: Setup, stop_requested: Callable[[], bool]) -> bool:
    """Returns whether the run has finished. Nothing in its folder is written until every check has passed."""
    s, ranks, tracker, model = recipe.settings, recipe.ranks, recipe.tracker, recipe.plan.model

    def claim_folder() -> None:
        refuse_other_contents(setup.record, s, model)
        outputs = [*plot_files(tracker.picture), *(file for part in recipe.parts.all() for file in part.outputs())]
        tracker.claim_loss_file([*claim_outputs(s.folder, model, outputs), *s.named_files])

    ranks.on_main(claim_folder)
    checkpoint, origin, trunk = newest_checkpoint(s.folder, ranks), setup.record["trunk"], None
    if origin and not checkpoint:
        trunk = find_trunk(Path(origin["checkpoint"]), recipe.name)
        checkpoint = open_trunk(trunk, setup.record, s, model, recipe.parts.carry, ranks)
    step = checkpoint.progress["step"] if checkpoint else 0
    if step > recipe.total_steps:
        raise UserError(f"{s.folder} has already made {step} steps; --max-steps cannot go below that")
    ranks.on_main(lambda: refuse_lesser_model(s.folder, 0 if trunk else step, recipe.total_steps))
    record = ranks.on_main(lambda: continue_record(setup.record, s, step))

    loop = Loop(recipe, checkpoint)
    with contextlib.closing(loop.engine), contextlib.ExitStack() as held:
        held.callback(tracker.close, "failed")  # unless it has been closed below
        ranks.on_main(lambda: keep_code(s.folder, record, setup.sources))
        ranks.on_main(lambda: write_record(s.folder, record))
        ranks.say(_introduction(recipe))
        if not checkpoint and ranks.is_main and (conversion := recipe.plan.describe()):
            ranks.say(conversion)
        if setup.shortfall:
            ranks.say(setup.shortfall)
        if trunk:
            ranks.say(f"Branching from {trunk.checkpoint}")
            ranks.on_main(lambda: tracker.take_over(trunk.folder, step) if trunk.has_metrics else None)
        elif checkpoint:
            ranks.say(f"Resuming from step {step}" if step < recipe.total_steps else f"All {step} steps are done")
        ranks.on_main(lambda: tracker.start(record, step))
        finished = loop.run(stop_requested)
        if finished:
            loop.engine.export(s.folder)
            ranks.on_main(lambda: write_record(s.folder, record | {"finished": True}))
        tracker.close("finished" if finished else "stopped")
    return finished


def _introduction(recipe: Recipe[Any]) -> str:
    s = recipe.settings
    origin = "a branch" if s.branch_from else "pre-trained" if recipe.fine_tunes else "from scratch"
    engine = f"deepspeed ZeRO-{s.zero_stage}" if s.strategy == "deepspeed" else s.strategy
    if s.hsdp:
        engine += f" in groups of {s.shards(recipe.ranks)}"
    return (
        f"{describe_model(recipe.plan.model)}, {origin}\n"
        f"Backend: {_BACKENDS[default_backend(recipe.device)]}; {s.precision}; {engine}; "
        f"ranks: {describe_ranks(s, recipe.ranks)}, threads on each: {torch.get_num_threads()}\n"
        f"Updates: {recipe.total_steps:,} of {s.rows_per_step} rows × {s.row_length:,} tokens "
        f"(micro-batch {s.rows_per_pass}, accumulation {s.accumulation_steps})"
    )


def _report(recipe: Recipe[Any], shortfall: str | None) -> None:
    folder = recipe.settings.folder
    recipe.tracker.plot()
    load = functools.cache(lambda: load_model(folder).to(recipe.device))
    with torch.no_grad():
        for part in recipe.parts.all():
            part.finish(load)
    result = describe_result(folder, not recipe.plan.model.causal, recipe.settings.branch_from is not None)
    for line in (result, shortfall):
        if line:
            recipe.say(line)
    recipe.say(f"The model, its metrics and plots are in {folder}")
