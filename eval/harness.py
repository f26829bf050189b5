"""Score a causal model with EleutherAI's lm-evaluation-harness.

python eval/harness.py --model runs/amber-demo --tasks hellaswag piqa my_task.yaml
"""

import contextlib
import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from longzoo.files import claim, write_file, write_json
from longzoo.models.base import LanguageModel
from longzoo.utils.cli import script
from longzoo.utils.command_line import parse
from longzoo.utils.errors import UserError
from longzoo.utils.extras import require
from longzoo.utils.inference import Dtype, open_model, require_extension
from longzoo.utils.text import printable
from longzoo.utils.tokenizer import Tokenizer, check_fits

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Score a causal model with lm-evaluation-harness."""

    model: str
    """A model folder, a run, a checkpoint or a hub id."""
    tasks: tuple[str, ...]
    """The harness's task names, or paths of task files in YAML. A task file can run code: use only those you trust."""
    include_path: str | None = None
    """A folder of further tasks, to be named in --tasks."""
    tokenizer: str | None = None
    """By default the model's own."""
    num_fewshot: int | None = None
    """Examples before each question; by default each task's own number."""
    limit: int | None = None
    """Score only this many documents of each task."""
    batch_size: int = 8
    max_length: int | None = None
    """Longer contexts lose their start. By default the model's own limit; a recurrent model has none."""
    metadata: str = "{}"
    """A JSON object for tasks that make their own data, such as RULER's {"max_seq_lengths": [4096]}."""
    device: str | None = None
    """By default a GPU if there is one."""
    dtype: Dtype = "float32"
    """Of the weights; int8 runs on a CPU. Losses are always summed in float32 or wider."""
    output_file: Path | None = None
    """Also write the scores to this .json file."""


def run_tasks(
    model: LanguageModel,
    tokenizer: Tokenizer,
    tasks: Sequence[str],
    *,
    include_path: str | Path | None = None,
    limit: int | None = None,
    num_fewshot: int | None = None,
    batch_size: int = 8,
    max_length: int | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> dict[str, dict[str, float]]:
    """Task -> metric -> value, with metrics named as `acc`, `acc_stderr` or, behind a filter, `exact_match,strict`."""
    lm_eval = require("lm_eval")
    from longzoo.eval.scoring.harness_model import HarnessModel

    check_fits(tokenizer, model)
    if limit is not None and limit < 1:
        raise UserError(f"--limit must be at least 1, not {limit}")
    if num_fewshot is not None and num_fewshot < 0:
        raise UserError(f"--num-fewshot must not be negative, not {num_fewshot}")
    adapter = HarnessModel(model, tokenizer, batch_size, max_length)
    with tempfile.TemporaryDirectory() as folder:  # tasks that make their own data load the tokenizer by name
        for name, content in tokenizer.files().items():
            write_file(Path(folder, name), content)
        manager, loaded = _load_tasks(tasks, include_path, {"tokenizer": folder, **(metadata or {})})
        results = lm_eval.simple_evaluate(
            adapter, tasks=loaded, task_manager=manager, limit=limit, num_fewshot=num_fewshot, log_samples=False
        )["results"]
    if adapter.cut_requests:
        print(f"{adapter.cut_requests} contexts were cut to their last {adapter.max_length} tokens", file=sys.stderr)
    return {
        task: {
            name.removesuffix(",none"): float(value)
            for name, value in metrics.items()
            if "," in name and not isinstance(value, str)
        }
        for task, metrics in results.items()
    }


def _load_tasks(
    tasks: Sequence[str], include_path: str | Path | None, metadata: dict[str, Any]
) -> tuple[Any, list[Any]]:
    names = [name for task in tasks for name in ([task] if Path(task).is_file() else task.split(",")) if name]
    if not names:
        raise UserError("--tasks names no task")
    if include_path is not None and not Path(include_path).is_dir():
        raise UserError(f"--include-path {include_path} is not a folder")
    for name in names:
        if name.endswith((".yaml", ".yml")) and not Path(name).is_file():
            raise UserError(f"the task file {name} does not exist")
    # Indexing the harness's own thousands of tasks takes seconds, so it waits until a name needs it.
    for include_defaults in (False, True):
        manager = require("lm_eval.tasks").TaskManager(
            include_path=include_path, include_defaults=include_defaults, metadata=metadata
        )
        local = [name for name in names if name in manager.all_subtasks or _is_single_task(Path(name))]
        if len(local) == len(names):
            break
    loaded: list[Any] = []
    for name in names:
        if name not in manager.all_tasks and not Path(name).is_file():
            raise UserError(
                f"{name} is neither a task file nor one of the harness's tasks, which `lm-eval ls tasks` lists"
            )
        try:
            found = manager.load([name])
        except Exception as error:  # a task file can raise anything, and so can the download of its data
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            extra = isinstance(error, ImportError) and any(word in reason for word in ("nltk", "wonderwords", "ruler"))
            remedy = "; RULER's tasks need pip install 'lm-eval[ruler]'" if extra else ""
            raise UserError(f"could not load the task {name} ({reason}){remedy}") from error
        if any(getattr(task, "UNSAFE_CODE", False) for task in found["tasks"].values()):
            raise UserError(f"the task {name} would run code that the model writes, which longzoo does not allow")
        loaded += list(found["groups"].values())[:1] or found["tasks"].values()
    return manager, loaded


def _is_single_task(path: Path) -> bool:
    """A group's file may name the harness's own tasks."""
    return path.is_file() and b"group" not in path.read_bytes()


def _read_metadata(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise UserError(f'--metadata takes a JSON object such as {{"max_seq_lengths": [4096]}}, not {text}')


@script
def main(argv: Sequence[str] | None = None) -> None:
    settings = parse(Settings, argv, aliases={"m": "model"})
    require("lm_eval")
    require_extension(settings, "output_file", ".json")
    claim(settings.output_file)
    metadata = _read_metadata(settings.metadata)
    model, tokenizer = open_model(settings.model, settings.tokenizer, settings.device, getattr(torch, settings.dtype))
    scores = run_tasks(
        model,
        tokenizer,
        settings.tasks,
        include_path=settings.include_path,
        limit=settings.limit,
        num_fewshot=settings.num_fewshot,
        batch_size=settings.batch_size,
        max_length=settings.max_length,
        metadata=metadata,
    )
    for task, metrics in scores.items():
        for name, value in metrics.items():
            metric, comma, selection = name.partition(",")
            if not metric.endswith("_stderr"):
                error = metrics.get(f"{metric}_stderr{comma}{selection}")
                print(printable(f"{task:<24} {name:<24} {value:.4f}" + ("" if error is None else f" ± {error:.4f}")))
    if settings.output_file:
        report = {"format_version": FORMAT_VERSION, "settings": vars(settings), "scores": scores}
        write_json(settings.output_file, report)


if __name__ == "__main__":
    main()
