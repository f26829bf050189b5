"""Where metrics go: metrics.jsonl, the progress bar and, on request, TensorBoard and Weights & Biases."""

import contextlib
import json
import math
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from tqdm import tqdm

from ...files import adopt, finite, reserve, writing_as
from ...utils.errors import UserError
from ...utils.extras import require
from ...utils.metrics import each_line, last_line, read_series
from ...utils.plots import Line, line_plot
from ...utils.text import printable
from ..config.settings import TrainSettings
from .event_file import EventFile


class Tracker:
    """Does nothing until it is started, which happens on rank 0 only."""

    def __init__(self, settings: TrainSettings) -> None:
        self._settings = settings
        self._file = settings.folder / "metrics.jsonl"
        self.picture = settings.folder / f"loss.{settings.plot_format}"
        self._bar: tqdm[Any] | None = None
        self._wandb: Any = None
        self._events: EventFile | None = None
        self._unwritten, self._writing = b"", threading.Lock()  # a checkpoint's thread writes too
        self._loss_file: Path | None = None

    def copy_losses_to(self, file: Path) -> None:
        """Also keep each update's loss, one per line, in `file`."""
        self._loss_file = file

    def claim_loss_file(self, taken: Iterable[Path]) -> None:
        """It may replace only a list of losses that a run wrote. `taken` are this run's other files and its data."""
        if not (file := self._loss_file):
            return
        head, first = b"", next(filter(None, map(_loss_line, each_line(self._settings.folder))), "").encode()
        if file.is_file():
            with file.open("rb") as earlier:
                head = earlier.read(1 << 16)
        if file.resolve() in {path.resolve() for path in taken} or not re.fullmatch(rb"[-+.\denaif\n]*", head):
            raise UserError(f"--log-loss {file} holds, or is to hold, something else; choose another file")
        with writing_as("train --log-loss"):
            if first and head.startswith(first):
                adopt(file)
            reserve(file)

    def take_over(self, trunk: Path, step: int) -> None:
        """Begin with the lines that another run logged up to `step`."""
        reserve(self._file)
        with (trunk / self._file.name).open("rb") as lines:
            self._file.write_bytes(lines.read(last_line(trunk, step)[1]))

    def start(self, record: Mapping[str, Any], step: int) -> None:
        """Forget the steps after `step`, which are about to be repeated."""
        reserve(self._file)
        with self._file.open("ab") as log:
            log.truncate(last_line(self._settings.folder, step)[1] if step else 0)
        if self._loss_file:
            with self._loss_file.open("w") as file:
                file.writelines(map(_loss_line, each_line(self._settings.folder)))
        if self._settings.tensorboard:
            self._events = EventFile(self._settings.folder, each_line(self._settings.folder))
        if self._settings.wandb:
            with self._optional():
                self._wandb = require("wandb").init(
                    project=self._settings.wandb,
                    name=self._settings.run_name or self._settings.folder.resolve().name,
                    id=record["id"],
                    resume="allow",
                    dir=self._settings.folder,
                    config={**record["settings"], "model_config": record["model"]},
                )
                self._wandb.define_metric("*", step_metric="step")
        # In a log file every redraw stays, so there the bar is redrawn rarely.
        interval = 0.2 if sys.stderr.isatty() else 20
        self._bar = tqdm(
            total=record["total_steps"], initial=step, unit="step", mininterval=interval, maxinterval=60, smoothing=0.05
        )

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._bar is None:
            return
        line = {"step": step, **metrics}
        with contextlib.suppress(OSError):  # tried again with the next line, and reported by the next checkpoint
            self._write(_encode(line))
            if self._loss_file:
                with self._loss_file.open("a") as file:
                    file.write(_loss_line(line))
        if self._events:
            try:
                self._events.add([finite(line)])
            except OSError as error:
                self._events = None
                warning = f"TensorBoard's file cannot be written ({error.strerror}); a resume makes it whole again"
                tqdm.write(f"warning: {warning}", file=sys.stderr)
        if "loss" in metrics:
            shown = {"loss": f"{metrics['loss']:.3f}", "tokens/s": f"{metrics['tokens_per_s']:,.0f}"}
            self._bar.set_postfix(shown, refresh=False)
            self._bar.update()
        if self._wandb:
            with self._optional():
                self._wandb.log(line)

    def log_html(self, step: int, name: str, html: str) -> None:
        """Send a page, whose text the caller has escaped, to Weights & Biases."""
        if self._wandb:
            with self._optional():
                self._wandb.log({"step": step, name: require("wandb").Html(html)})

    def sync(self) -> None:
        """Put every line so far on the disk, so that none is lost that the next checkpoint covers."""
        if self._bar is not None:
            self._write()
            with self._file.open("ab") as file:
                os.fsync(file.fileno())

    def plot(self) -> None:
        folder = self._settings.folder
        training, held_out = Line(*read_series(folder, "loss")), Line(*read_series(folder, "eval_loss"))
        errors = dict(zip(*read_series(folder, "eval_loss_error"), strict=True))
        series = {"training": training, "held out": held_out._replace(error=list(map(errors.get, held_out.x)))}
        lines = {label: line for label, line in series.items() if line.x}
        line_plot(self.picture, lines, xlabel="update", ylabel="loss (nats per token)")

    def close(self, ending: Literal["finished", "stopped", "failed"] = "finished") -> None:
        if self._bar is not None:
            self._bar.close()
        if self._wandb:
            with self._optional():
                if ending == "stopped":
                    self._wandb.mark_preempting()
                self._wandb.finish(exit_code=int(ending != "finished"))
        self._bar = self._wandb = self._events = None

    def _write(self, lines: bytes = b"") -> None:
        with self._writing:
            self._unwritten += lines
            with self._file.open("ab", buffering=0) as file:
                while self._unwritten:
                    self._unwritten = self._unwritten[file.write(self._unwritten) :]

    @contextlib.contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever the tracker does, training goes on
            self._wandb = None
            reason = printable(str(error).strip().partition("\n")[0])
            tqdm.write(f"warning: Weights & Biases failed ({reason}); metrics go to {self._file} only", file=sys.stderr)


def _loss_line(line: Mapping[str, Any]) -> str:
    return "" if "loss" not in line else f"{math.nan if line['loss'] is None else line['loss']}\n"


def _encode(line: Mapping[str, Any]) -> bytes:
    return json.dumps(finite(dict(line))).encode() + b"\n"
