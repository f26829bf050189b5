"""Runs as a table and as curves. Those that differ in their seed alone are one row and one line."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...models.errors import ModelError
from ...models.loading import plan_model
from ...train.trainer.identity import experiment
from ...train.trainer.scores import is_meaningful
from ...utils.errors import UserError
from ...utils.metrics import each_line
from ...utils.plots import Line, Panel
from ...utils.run_record import Record, read_run_file

AXES = {
    "steps": "updates",
    "tokens": "training tokens",
    "flops": "training compute (FLOPs)",
    "time": "training time (s)",
}
LOSSES = {"loss": "training loss (nats per token)", "eval_loss": "held-out loss (nats per token)"}
_BINS = 60  # of a curve
_SHOWN_DIGESTS = {"#start": "first weights", "#code": "code", "#trunk": "trunk"}  # and their columns

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Run:
    folder: Path
    record: Record
    spent: Mapping[str, Floats]  # along each of AXES, after each update
    series: Mapping[str, tuple[NDArray[np.int64], Floats]]  # a metric's steps and values
    scores: Mapping[str, Any]  # the last validation

    @property
    def facts(self) -> dict[str, Any]:
        """All that two runs must share to count as one experiment."""
        made = len(self.spent["steps"]) and int(self.spent["steps"][-1])
        return experiment(self.record) | {"updates made": made, "#scored": self.scores.get("eval_tokens")}

    @property
    def parameters(self) -> int | None:
        try:
            return self.record.get("parameters") or sum(x.numel() for x in plan_model(self.folder).model.parameters())
        except ModelError:  # of an earlier release, and no model is saved
            return None

    @property
    def flops_estimated(self) -> bool:
        """Whether some layer's FLOPs were only estimated, or may have been."""
        if "flops_estimated" in self.record:
            return bool(self.record["flops_estimated"])
        try:
            return plan_model(self.folder).model.flops_estimated
        except ModelError:  # of an earlier release, with a layer of the user's or with no model saved
            return True


def read_run(folder: Path, metrics: Sequence[str]) -> Run:
    if not (folder / "run.json").is_file():
        raise UserError(f"{folder} is not a run folder: it has no run.json")
    updates, points, scores, tokens = [], dict[str, list[Any]](), dict[str, Any](), 0
    for line in each_line(folder):
        if "tokens_per_s" in line:
            seconds = (line["tokens"] - tokens) / line["tokens_per_s"]
            updates.append((line["step"], tokens := line["tokens"], seconds * line["model_flops_per_s"], seconds))
        scores = line if "eval_loss" in line else scores
        for name in metrics:
            if line.get(name) is not None:
                points.setdefault(name, []).append((line["step"], line[name]))
    if not updates:
        raise UserError(f"{folder} has made no update yet, so there is nothing to compare")
    steps, tokens_after, flops, seconds_of = np.array(updates, np.float64).T
    if steps[0] > 1:  # a branch whose trunk's lines were out of reach: what went before is unknown
        flops[0] = seconds_of[0] = math.nan
    spent = {"steps": steps, "tokens": tokens_after, "flops": flops.cumsum(), "time": seconds_of.cumsum()}
    series = {name: (np.array([p[0] for p in own]), np.array([p[1] for p in own])) for name, own in points.items()}
    return Run(folder, read_run_file(folder / "run.json"), spent, series, scores)


def group_runs(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """By name: what the folders of a group's runs have in common."""
    alike: dict[str, list[Run]] = {}
    for run in runs:
        alike.setdefault(json.dumps(run.facts, sort_keys=True), []).append(run)
    root = os.path.commonpath([run.folder.resolve().parent for run in runs])
    names = {key: [str(run.folder.resolve().relative_to(root)) for run in own] for key, own in alike.items()}
    short = {key: own[0] if len(own) == 1 else os.path.commonprefix(own) + "*" for key, own in names.items()}  # noqa: RUF071
    clear = len({*short.values()} - {"*"}) == len(short)
    return {short[key] if clear else " + ".join(names[key]): own for key, own in alike.items()}


def tabulate(groups: Mapping[str, Sequence[Run]]) -> list[dict[str, Any]]:
    """A row for each group. A figure is its mean over the seeds, and a spread their standard deviation."""
    facts = {name: runs[0].facts for name, runs in groups.items()}
    keys = dict.fromkeys(key for own in facts.values() for key in own)
    differing = [key for key in keys if len({repr(own[key]) for own in facts.values() if key in own}) > 1]
    if all(own["updates made"] == own["max_steps"] for own in facts.values()):
        differing = [key for key in differing if key != "updates made"]
    rows, on_tasks = [], any("#task" in own for own in facts.values())
    for name, runs in groups.items():
        row: dict[str, Any] = {"run": name}
        for column in ("model", "task"):  # these are compared by what they stand for, and shown by their names
            if len({own[0].record["settings"].get(column) for own in groups.values()}) > 1:
                row[column] = runs[0].record["settings"].get(column)
        for key in differing:
            if key in ("#training data", "#first chunk"):
                row["data"] = runs[0].record["settings"].get("data") or "built-in"
            elif key in _SHOWN_DIGESTS:
                row[_SHOWN_DIGESTS[key]] = str(facts[name][key] or "")[:8]
            elif not key.startswith("#") and row.get(column := key.rpartition(":")[2]) is None:
                row[column] = facts[name].get(key)
        row |= {"seeds": len(runs), "parameters": runs[0].parameters}
        row |= {axis: float(np.mean([run.spent[axis][-1] for run in runs])) for axis in ("tokens", "flops", "time")}
        for metric in ("eval_loss", "eval_bits_per_byte", *(["eval_accuracy"] if on_tasks else [])):
            values = np.array([run.scores.get(metric) for run in runs], np.float64)
            row |= {metric: values.mean(), f"{metric}_spread": values.std(ddof=1) if len(runs) > 1 else math.nan}
        rows.append(row | {"flops_estimated": runs[0].flops_estimated})
    return rows


def warnings_about(groups: Mapping[str, Sequence[Run]]) -> Iterator[str]:
    def sides(describe: Any) -> str:
        found: dict[str, list[str]] = {}
        for name, [run, *_] in groups.items():
            if run.scores:
                found.setdefault(repr(describe(run)), []).append(name)
        return " against ".join(", ".join(names) for names in found.values()) if len(found) > 1 else ""

    def rows(run: Run) -> Any:
        s = run.record["settings"]
        asked = s.get("mask_documents", s.get("document_resets"))
        return s["seq_length"] * s.get("eval_windows", 1), bool(run.record.get("has_masks") if asked is None else asked)

    causes = {
        "their tokenizers differ; compare bits per byte": lambda run: run.record["data"].get("tokenizer"),
        "their tasks differ": lambda run: run.record["data"].get("task"),
        "their held-out data differs": lambda run: run.record["data"].get("validation data"),
        "they took different parts of the held-out data": lambda run: (
            run.scores.get("eval_tokens"),
            run.record["settings"].get("eval_tokens") and rows(run),
        ),
    }
    for cause, describe in causes.items():
        if split := sides(describe):
            yield f"these runs were scored on different tokens, as {cause}: {split}"
            break
    if split := sides(rows):
        yield f"these runs were scored with different amounts of context: {split}"
    for name, runs in groups.items():
        made, seeds = int(runs[0].spent["steps"][-1]), {run.record["settings"]["seed"] for run in runs}
        if made < runs[0].record.get("total_steps", 0):
            yield f"{name} has made {made:,} of its {runs[0].record['total_steps']:,} updates"
        if not is_meaningful(runs[0].scores):
            yield f"{name} was scored on only {runs[0].scores['eval_tokens']} tokens, which is too few to mean anything"
        if len(seeds) < len(runs):
            yield f"{name} holds a seed twice, which makes its spread look smaller than it is"
        if runs[0].record["model"]["family"] == "d3pm":
            yield f"{name} is a diffusion model, whose held-out loss is an upper bound"


def curves(groups: Mapping[str, Sequence[Run]], metric: str, axis: str) -> Panel:
    """Means over bins of updates, with the standard error between seeds."""
    lines = {}
    for name, runs in groups.items():
        steps = sorted(set.intersection(*({*run.series.get(metric, ([],))[0]} for run in runs)))
        if not steps:
            continue
        firsts = np.unique(np.linspace(0, len(steps), _BINS, endpoint=False).astype(int))
        x = [np.interp(steps, [0, *run.spent["steps"]], [0, *run.spent[axis]]) for run in runs]
        y = [np.interp(steps, *run.series[metric]) for run in runs]
        x_bins, y_bins = (np.add.reduceat(v, firsts, 1) / np.diff(firsts, append=len(steps)) for v in (x, y))
        error = y_bins.std(0, ddof=1) / math.sqrt(len(runs)) if len(runs) > 1 else None
        lines[name] = Line(x_bins.mean(0), y_bins.mean(0), error)
    return Panel(lines, xlabel=AXES[axis], ylabel=LOSSES.get(metric, metric))
