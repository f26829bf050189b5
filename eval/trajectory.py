"""Score every finished `ckpt_{c}` of a run, once or as they appear, and plot score against tokens."""

import dataclasses
import hashlib
import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from longzoo.eval.chunks.held_out import ChunkSettings, HeldOut, open_held_out, score_sources
from longzoo.eval.chunks.snapshots import Snapshot, list_snapshots
from longzoo.eval.harness import run_tasks
from longzoo.files import adopt, claim, finite, reserve, write_json
from longzoo.models.base import LanguageModel
from longzoo.models.errors import ModelError
from longzoo.models.formats.json_file import read_json
from longzoo.models.limits import MAX_BATCH, MAX_LENGTH
from longzoo.models.loading import load_model, plan_model
from longzoo.utils.cli import script
from longzoo.utils.command_line import parse
from longzoo.utils.data.sources import short_names
from longzoo.utils.errors import UserError
from longzoo.utils.flags import flag, setting
from longzoo.utils.inference import Dtype, choose_device, device_for
from longzoo.utils.metrics import last_line
from longzoo.utils.plots import Line, Panel, PlotFormat, plot_panels, plots_in
from longzoo.utils.ranks import Ranks
from longzoo.utils.run_record import training_settings
from longzoo.utils.tables import write_csv
from longzoo.utils.text import printable
from longzoo.utils.tokenizer import Tokenizer, choose_tokenizer

FORMAT_VERSION = 1
ATTEMPTS = 3  # at a checkpoint that does not load, when watching
YLABELS = {"loss": "held-out loss (nats per token)", "bits_per_byte": "held-out loss (bits per byte)"}
Scores = dict[str, float | None]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Score the model that train/amber.py saved after each chunk. Scores are kept, so only new work is done."""

    workdir: Path = Path("runs/amber-paper")
    """The run's folder."""
    output_dir: Path | None = None
    """Where scores and plots go. Default: the run's folder."""
    plot_format: PlotFormat = "png"
    """The kind of file that plots are saved as. trajectory.csv holds the numbers of all."""
    watch: bool = False
    """Wait for further checkpoints until the run has finished."""
    poll_seconds: float = 30.0
    """The pause between two looks at the folder."""
    valid_data: tuple[str, ...] = ()
    """The sources to score. Default: those that the run validates on."""
    seq_length: int | None = setting(None, at_least=1, at_most=MAX_LENGTH)
    """Tokens per row. Default: the run's."""
    eval_tokens: int | None = None
    """Score about this many tokens, shared equally among the sources. Default: all."""
    tasks: tuple[str, ...] = ()
    """Also score by these lm-evaluation-harness tasks or task files. NAME:5 sets one task's number of shots."""
    include_path: str | None = None
    """A folder of further tasks."""
    num_fewshot: int | None = None
    """Examples before each question. Default: each task's own number."""
    limit: int | None = None
    """Score only this many documents of each task."""
    tokenizer: str | None = None
    """Default: the one saved with the checkpoints."""
    batch_size: int = setting(8, at_least=1, at_most=MAX_BATCH)
    """Rows at once. It is halved when a GPU runs out of memory."""
    device: str | None = None
    """Default: a GPU if there is one."""
    dtype: Dtype = "float32"
    """Of the weights; int8 runs on a CPU. Losses are always summed in float32 or wider."""


@dataclass(frozen=True)
class Measure:
    """One file `eval_{name}.json` for each checkpoint."""

    name: str
    request: Any  # all that the scores depend on, but for the model
    run: Callable[[LanguageModel, int], Scores]  # given a batch size


def held_out_scores(
    sources: dict[str, HeldOut], options: dict[str, Any], tokenizer: Tokenizer, model: LanguageModel, batch: int
) -> Scores:
    score, each = score_sources(model, sources, tokenizer, Ranks(), batch_size=batch, **options)
    scores: Scores = {"loss": score.loss, "loss_error": score.loss_error, "scored_tokens": score.tokens}
    if score.bytes:
        scores["bits_per_byte"] = score.bits_per_byte
    for name, own in each.items():
        scores |= {f"loss/{name}": own.loss, f"loss_error/{name}": own.loss_error}
    return scores


def task_scores(task: str, options: dict[str, Any], tokenizer: Tokenizer, model: LanguageModel, batch: int) -> Scores:
    results = run_tasks(model, tokenizer, [task], batch_size=batch, **options)
    return {f"{metric}/{name}": value for name, metrics in results.items() for metric, value in metrics.items()}


def choose_measures(s: Settings, first: Snapshot) -> list[Measure]:
    model = plan_model(first.folder, weights=False).model
    tokenizer = choose_tokenizer(s.tokenizer, model)
    run = training_settings(s.workdir)
    kept = {field.name: run[field.name] for field in dataclasses.fields(ChunkSettings) if field.name in run}
    data = dataclasses.replace(ChunkSettings(**kept), overwrite_cache=False)
    if s.valid_data:
        data = ChunkSettings(valid_data=s.valid_data, seq_length=data.seq_length, cache_dir=data.cache_dir)
    try:
        sources = open_held_out(data, tokenizer, model.vocab_size) if run or s.valid_data else {}
    except UserError as error:
        hint = "" if s.valid_data else "\nThat is the run's data: go to the folder it ran in, or give --valid-data."
        raise UserError(f"{error}{hint}") from error
    measures = []
    if sources:
        rows: dict[str, Any] = {"length": s.seq_length or data.seq_length, "most_tokens": s.eval_tokens}
        rows["mask_documents"] = run.get("mask_documents", False)
        content = {name: held.fingerprint for name, held in sources.items()}
        measures.append(Measure("loss", {"data": content, **rows}, partial(held_out_scores, sources, rows, tokenizer)))
    for spec, name in zip(s.tasks, short_names(["loss", *s.tasks])[1:], strict=True):
        task, _, count = spec.rpartition(":")
        task, shots = (task, int(count)) if task and count.isdecimal() else (spec, s.num_fewshot)
        options = {"include_path": s.include_path, "limit": s.limit, "num_fewshot": shots}
        text = hashlib.sha256(Path(task).read_bytes()).hexdigest() if Path(task).is_file() else None
        request = {"task": task, "file": text, "tokenizer": tokenizer.identity["fingerprint"], **options}
        measures.append(Measure(name, request, partial(task_scores, task, options, tokenizer)))
    if not measures:
        raise UserError(f"the run in {s.workdir} holds nothing out; give --valid-data or --tasks")
    return measures


def score_snapshot(snapshot: Snapshot, measures: Sequence[Measure], s: Settings, folder: Path) -> Scores:
    """A result is written only once it is whole, and is used only for the same model and request."""
    dtype = getattr(torch, s.dtype)
    load = cache(lambda: load_model(snapshot.folder, dtype, device_for(dtype, s.device)))
    scores: Scores = {}
    for measure in measures:
        file = folder / snapshot.folder.name / f"eval_{measure.name}.json"
        stamp = {"format": FORMAT_VERSION, "step": snapshot.step, "saved": snapshot.written}
        stamp["request"] = measure.request | ({} if s.dtype == "float32" else {"dtype": s.dtype})
        try:
            result = read_json(file)
        except (OSError, ModelError):
            result = {}
        if result.keys() >= stamp.keys():
            adopt(file)
        if "scores" not in result or any(result.get(key) != value for key, value in stamp.items()):
            reserve(file)
            found = with_smaller_batches(partial(measure.run, load()), s.batch_size)
            write_json(file, result := stamp | {"scores": finite(found)})
        scores |= result["scores"]
    return scores


def with_smaller_batches(run: Callable[[int], Scores], batch_size: int) -> Scores:
    while batch_size:
        try:
            return run(batch_size)
        except torch.OutOfMemoryError:
            batch_size //= 2
    raise UserError("the device is out of memory even at --batch-size 1; lower --seq-length or use --device cpu")


def is_headline(name: str) -> bool:
    return not any(word in name.partition("/")[0] for word in ("_error", "_stderr", "scored_tokens", "sample_"))


def write_report(folder: Path, scored: dict[Snapshot, Scores], kind: PlotFormat) -> None:
    snapshots = sorted(scored, key=lambda snapshot: snapshot.chunk)
    names = list(dict.fromkeys(name for snapshot in snapshots for name in scored[snapshot]))
    rows = [[point.chunk, point.step, point.tokens, *map(scored[point].get, names)] for point in snapshots]
    write_csv(folder / "trajectory.csv", ["chunk", "step", "tokens", *names], rows)
    plots: dict[str, dict[str, Line]] = {}
    for name in filter(is_headline, names):
        metric, slash, label = name.partition("/")
        points = [point for point in snapshots if scored[point].get(name) is not None]
        error = f"{metric}_{'error' if metric == 'loss' else 'stderr'}{slash}{label}"  # ours, or the harness's
        values, errors = ([scored[point].get(key) for point in points] for key in (name, error))
        plots.setdefault(metric, {})[label or "all"] = Line([point.tokens for point in points], values, errors)
    for word, (metric, lines) in zip(short_names(list(plots)), plots.items(), strict=True):
        file = folder / (f"trajectory.{kind}" if metric == "loss" else f"trajectory_{word}.{kind}")
        plot_panels(file, [Panel(lines, xlabel="training tokens", ylabel=YLABELS.get(metric, metric))], table=False)


def has_finished(workdir: Path) -> bool:
    """An update is logged after its checkpoint is in place."""
    if not (workdir / "run.json").is_file():
        return False
    last = read_json(workdir / "run.json").get("total_steps")
    return bool(last_line(workdir)[0].get("step", 0) == last)


def follow(s: Settings, folder: Path) -> None:
    measures: list[Measure] = []
    scored: dict[Snapshot, Scores] = {}
    failures: dict[Snapshot, list[str]] = {}
    while True:
        is_last_look = not s.watch or has_finished(s.workdir)
        snapshots = list_snapshots(s.workdir)
        scored = {snapshot: scored[snapshot] for snapshot in snapshots if snapshot in scored}
        due = [point for point in snapshots if point not in scored and len(failures.get(point, ())) < ATTEMPTS]
        for snapshot in due:
            try:
                measures = measures or choose_measures(s, snapshot)
                scores = scored[snapshot] = score_snapshot(snapshot, measures, s, folder)
            except (ModelError, FileNotFoundError) as error:  # damaged, or being replaced by a restarted run
                failures.setdefault(snapshot, []).append(str(error))
                print(printable(f"warning: {snapshot.folder} was not scored: {error}"), file=sys.stderr)
                continue
            shown = ", ".join(f"{k} {math.nan if v is None else v:.4f}" for k, v in scores.items() if is_headline(k))
            print(printable(f"{snapshot.folder.name}, {snapshot.tokens:,} tokens: {shown}"), flush=True)
        if due and scored:
            write_report(folder, scored, s.plot_format)
        if is_last_look:
            break
        time.sleep(s.poll_seconds)
    if not snapshots:
        raise UserError(f"{s.workdir} holds no finished checkpoint ckpt_{{c}}; --watch waits for a run to save one")
    if missed := [snapshot for snapshot in snapshots if snapshot not in scored]:
        raise UserError(f"{len(missed)} of {len(snapshots)} checkpoints were not scored: {failures[missed[0]][-1]}")
    print(
        printable(f"The scores of {len(scored)} checkpoints are in {folder / 'trajectory.csv'}, with plots beside it")
    )


@script
def main(argv: Sequence[str] | None = None) -> None:
    s = parse(Settings, argv, aliases={"run-dir": "workdir"})
    for field in ("poll_seconds", "seq_length", "eval_tokens", "batch_size"):
        if (value := getattr(s, field)) is not None and not 0 < value < math.inf:
            raise UserError(f"{flag(field)} must be above 0, not {value}")
    s = dataclasses.replace(s, workdir=s.workdir.expanduser())
    choose_device(s.device)
    if not s.workdir.is_dir():
        if not s.watch:
            raise UserError(f"--workdir {s.workdir} is not a folder")
        print(printable(f"Waiting for {s.workdir} to appear"), flush=True)
        while not s.workdir.is_dir():
            time.sleep(s.poll_seconds)
    folder = (s.output_dir or s.workdir).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".trajectory.lock").acquire(timeout=1)
    except Timeout:
        raise UserError(f"another process is scoring into {folder}; stop it or choose another --output-dir") from None
    with held:
        if (table := folder / "trajectory.csv").is_file() and table.read_bytes().startswith(b"chunk,step,tokens"):
            adopt(table, *(file for file in plots_in(folder) if file.name.startswith("trajectory")))
        # The tasks' metrics, which name the other plots, are known only once they are scored.
        claim(table, folder / f"trajectory.{s.plot_format}", *folder.glob(f"trajectory_*.{s.plot_format}"))
        follow(s, folder)


if __name__ == "__main__":
    main()
