"""A run from its command line to its saved model."""

import contextlib
import functools
import inspect
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ...files import spelled, write_json
from ...kernels.runtime import default_backend
from ...models.loading import load_model
from ...utils.cli import read_flags, script
from ...utils.errors import UserError
from ...utils.extras import require
from ...utils.inference import keep_chat_template, name_special_tokens
from ...utils.metrics import read_series
from ...utils.ranks import Ranks
from .branch import find_trunk, open_trunk
from .checkpoints import newest_checkpoint
from .dry_run import describe_model, describe_plan, describe_ranks
from .loop import Loop
from .memory import require_room
from .recipe import Recipe
from .resolve import resolve
from .run_folder import claim_outputs, describe_run, lock_folder, read_record, refuse_lesser_model

_BACKENDS = {"cpu": "cpu (native kernels)", "triton": "triton", "reference": "reference (plain PyTorch, slow)"}


@script
def train(recipe_class: type[Recipe[Any]], argv: Sequence[str] | None = None) -> None:
    """Start the run that the command line describes, or resume it."""
    given = read_flags(recipe_class.settings_class, argv, recipe_class.aliases, recipe_class.presets.get("demo"))
    run(recipe_class, given, sys.argv[1:] if argv is None else argv)


def run(recipe_class: type[Recipe[Any]], given: Mapping[str, Any], argv: Sequence[str] | None = None) -> Path:
    """`train` from the flags' values; returns the run's folder. Only a command, which has `argv`, starts processes."""
    with Ranks.detect().starting(meet=not given.get("dry_run")) as launched:
        settings, ranks = resolve(recipe_class, given, launched)
        folder: Path = settings.folder
        if argv is None and (settings.dry_run or ranks != launched):
            raise UserError("a dry run, and a run that starts its own ranks, need the command line")
        if settings.dry_run:
            recipe = recipe_class(settings, ranks, torch.device("meta"))
            _spend_tokens(recipe, _origin(recipe))
            recipe.say(f"{recipe.name}, preset {settings.preset}\n{describe_plan(recipe)}")
            return folder
        if argv is not None and ranks.world_size > 1 and not ranks.launched:
            if settings.standard.context_parallel > 1:
                recipe_class(settings, ranks, torch.device("meta"))  # what cannot be split is refused once, here
            _start_ranks(recipe_class, argv, ranks)
            return folder
        recipe = recipe_class(settings, ranks, ranks.claim_device(settings.device, settings.threads))
        _spend_tokens(recipe, origin := _origin(recipe))
        _prepare(recipe)
        recipe.total_steps, shortfall = _count_steps(recipe)
    with contextlib.ExitStack() as held:
        with (
            _stop_signals(ranks.launched) as stop_requested,
            _deterministic() if settings.standard.deterministic else contextlib.nullcontext(),
            ranks.connect(recipe.device, always=settings.strategy != "ddp"),
        ):
            ranks.on_main(lambda: held.enter_context(lock_folder(settings.folder)))
            ranks.require_shared(settings.folder)
            finished = _run(recipe, origin, stop_requested, shortfall)
        if not finished:
            raise SystemExit(0)  # a caller must not go on as though training were over
        if ranks.is_main:
            _report(recipe, shortfall)
    return folder


def _origin(recipe: Recipe[Any]) -> dict[str, Any] | None:
    """Where a branch leaves its trunk. That stays as it was at first, though the trunk may have gone on."""
    s = recipe.settings.standard
    if s.branch_from is None:
        return None
    if record := read_record(s.folder):
        if not record.get("trunk"):
            raise UserError(f"{s.folder} holds a run that is not this branch; give it an --output-dir of its own")
        return dict(record["trunk"])
    return find_trunk(s.branch_from, recipe.name).origin()


def _spend_tokens(recipe: Recipe[Any], origin: Mapping[str, Any] | None) -> None:
    """Turn --max-tokens into updates. A trunk's tokens count."""
    s, start = recipe.settings, origin or {"step": 0, "tokens": 0}
    if budget := s.standard.max_tokens:
        s.max_steps = max(1, start["step"] - (start["tokens"] - budget) // (s.rows_per_step * recipe.row_length))


def _prepare(recipe: Recipe[Any]) -> None:
    settings = recipe.settings
    if settings.wandb:
        require("wandb")
    recipe.say(f"{recipe.name}, preset {settings.preset}, in {settings.folder}")
    if "TORCHELASTIC_RUN_ID" in os.environ and torch.__version__ < "2.12":
        recipe.say("warning: before torch 2.12, torchrun gives a run only 30 seconds to save after a signal")
    require_room(recipe)
    recipe.load_data()
    settings.freeze()  # not earlier, as a released recipe may fill one in from its model or data
    recipe.prepare_parts()
    name_special_tokens(recipe.plan.model, recipe.tokenizer, None if recipe.plan.pretrained else recipe.typical_data())
    recipe.plan.model.tokenizer_files = recipe.tokenizer.files()
    data = getattr(recipe, "train_data", None)
    keep_chat_template(recipe.plan.model, recipe.tokenizer, settings.standard.chat_template, data)


def _count_steps(recipe: Recipe[Any]) -> tuple[int, str | None]:
    """The run's length, and a warning if the data cuts it short."""
    planned, available = recipe.planned_steps(), recipe.available_steps()
    settings = recipe.settings
    if available == 0:
        raise UserError(
            f"the training data is too short for one update of {settings.rows_per_step} rows of {recipe.row_length} "
            "tokens; give more --data, or lower --global-batch-size or --seq-length"
        )
    if planned and available and available < planned:
        return available, f"warning: the data runs out after {available} of the {planned} steps asked for"
    if steps := planned or available:
        return steps, None
    raise UserError("this run has no natural end; give --max-steps")


def _run(
    recipe: Recipe[Any], origin: Mapping[str, Any] | None, stop_requested: Callable[[], bool], shortfall: str | None
) -> bool:
    settings, ranks = recipe.settings, recipe.ranks
    record = ranks.on_main(lambda: describe_run(recipe, origin))
    ranks.on_main(lambda: claim_outputs(recipe))
    checkpoint = newest_checkpoint(settings.folder, ranks, recipe.say)
    trunk = find_trunk(Path(origin["checkpoint"]), recipe.name) if origin and not checkpoint else None
    checkpoint = open_trunk(trunk, recipe, record) if trunk else checkpoint
    step = checkpoint.progress["step"] if checkpoint else 0
    if step > recipe.total_steps:
        raise UserError(f"{settings.folder} has already made {step} steps; --max-steps cannot go below that")
    ranks.on_main(lambda: refuse_lesser_model(recipe, 0 if trunk else step))
    loop = Loop(recipe, checkpoint)
    with contextlib.closing(loop.engine), contextlib.ExitStack() as held:
        held.callback(recipe.tracker.close, "failed")  # unless it has been closed below
        ranks.on_main(lambda: write_json(settings.folder / "run.json", spelled(record)))
        recipe.say(_introduction(recipe))
        if shortfall:
            recipe.say(shortfall)
        if trunk:
            recipe.say(f"Branching from {trunk.checkpoint}")
            ranks.on_main(lambda: recipe.tracker.take_over(trunk.folder, step) if trunk.has_metrics else None)
        elif checkpoint:
            recipe.say(f"Resuming from step {step}" if step < recipe.total_steps else f"All {step} steps are done")
        ranks.on_main(lambda: recipe.tracker.start(record, step))
        finished = loop.run(stop_requested)
        if finished:
            loop.engine.export(settings.folder)
        recipe.tracker.close("finished" if finished else "stopped")
    return finished


def _introduction(recipe: Recipe[Any]) -> str:
    s = recipe.settings
    origin = "a branch" if s.standard.branch_from else "pre-trained" if recipe.plan.pretrained else "from scratch"
    engine = f"deepspeed ZeRO-{s.zero_stage}" if s.strategy == "deepspeed" else s.strategy
    engine += f" in groups of {s.shards(recipe.ranks)}" if s.standard.hsdp else ""
    return (
        f"{describe_model(recipe.plan.model)}, {origin}\n"
        f"Backend: {_BACKENDS[default_backend(recipe.device)]}; {s.precision}; {engine}; "
        f"ranks: {describe_ranks(recipe)}, threads on each: {torch.get_num_threads()}\n"
        f"Updates: {recipe.total_steps:,} of {s.rows_per_step} rows × {recipe.row_length:,} tokens "
        f"(micro-batch {s.rows_per_pass}, accumulation {s.accumulation_steps})"
    )


def _report(recipe: Recipe[Any], shortfall: str | None) -> None:
    folder = recipe.settings.folder
    recipe.tracker.plot()
    with torch.no_grad():
        recipe.finish(functools.cache(lambda: load_model(folder).to(recipe.device)))
    bits = read_series(folder, "eval_bits_per_byte")[1]
    if bits and recipe.plan.model.causal:
        recipe.say(f"Held-out bits per byte: {bits[-1]:.3f}")
    if shortfall:
        recipe.say(shortfall)
    recipe.say(f"The model, its metrics and plots are in {folder}")


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # without which torch may refuse cuBLAS
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


@contextlib.contextmanager
def _stop_signals(launched: bool) -> Iterator[Callable[[], bool]]:
    """Turn Ctrl-C, SIGTERM and SIGUSR1 into a request that the loop answers between updates."""
    requested = threading.Event()

    def request(number: int, _: object) -> None:
        requested.set()
        if number == signal.SIGINT and not launched:  # a second Ctrl-C does not wait
            signal.signal(number, signal.default_int_handler)

    names = ("SIGINT", "SIGTERM", "SIGUSR1") if threading.current_thread() is threading.main_thread() else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    earlier = [signal.signal(number, request) for number in numbers]
    try:
        yield requested.is_set
    finally:
        for number, handler in zip(numbers, earlier, strict=True):
            # A launcher may repeat the signal that has just been answered.
            ignored = requested.is_set() and (launched or number != signal.SIGINT)
            signal.signal(number, signal.SIG_IGN if ignored else handler)


def _start_ranks(recipe_class: type[Recipe[Any]], argv: Sequence[str], ranks: Ranks) -> None:
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    nodes, per_node = ranks.world_size // ranks.local_size, ranks.local_size
    if nodes == 1:
        meeting = ["--standalone"]
    elif {"MASTER_ADDR", "NODE_RANK"} <= os.environ.keys():
        meeting = [f"--nnodes={nodes}", f"--node-rank={os.environ['NODE_RANK']}"]
        meeting += [f"--master-addr={os.environ['MASTER_ADDR']}", f"--master-port={os.getenv('MASTER_PORT', '29500')}"]
    else:
        raise UserError(f"{nodes} machines need a launcher (srun or torchrun), or MASTER_ADDR and NODE_RANK on each")
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600")  # time for the ranks to save after a signal
    options = [*meeting, f"--nproc-per-node={per_node}", "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1"]
    try:
        run.run(run.parse_args([*options, "--", inspect.getfile(recipe_class), *map(str, argv)]))
    except ChildFailedError:
        raise SystemExit(2) from None  # the ranks have said why
    except SignalException as stop:
        raise SystemExit(128 + stop.sigval) from None
