"""What a recipe of `longzoo reproduce` is written with.

    def run(lab: Lab) -> Findings:
        runs = {size: lab.train(size, "amber", model=size, max_steps=lab.pick(800, smoke=2)) for size in SIZES}
        bits = {size: lab.measure(f"{size}-score", score, runs[size]) for size in SIZES}
        return Findings(claim=..., verdict=..., reason=..., figures=[Figure(...)], plots=[lab.plot(...)])

    EXPERIMENT = Experiment("Amber", run, paper_commands=["python train/amber.py --preset paper"])

A recipe is straight-line code that runs from the top each time. A stage that has finished, with the same arguments, on
the same data and after the same earlier stages, returns at once; interrupted training resumes from its checkpoint.
"""

import functools
import hashlib
import importlib
import json
import os
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ...files import adopt, spelled, write_json
from ...models.formats.json_file import read_json
from ...utils.errors import UserError
from ...utils.inference import choose_device
from ...utils.metrics import read_metrics
from ...utils.plots import Panel, PlotFormat, plot_panels, plots_in
from ..benchmarks.machine import describe_hardware
from .findings import SEEDS, Cost, Figure, Findings, Table

if TYPE_CHECKING:
    from ...utils.data import Corpus

__all__ = ["Experiment", "Figure", "Findings", "Lab", "Run", "Table"]

FORMAT_VERSION = 1
T = TypeVar("T")


@dataclass(frozen=True)
class Experiment:
    title: str
    run: Callable[["Lab"], Findings]
    paper_commands: Sequence[str] = ()  # full size, as typed in a checkout; those of train/ are checked with --dry-run
    reads_text: bool = True
    parts: Sequence[str] = ()  # the names that `--only` may choose from


@dataclass(frozen=True)
class Run:
    """A finished stage. Pass it, and not its folder, to later stages: they then run again whenever it does."""

    folder: Path
    key: str
    cpu_seconds: float

    def __fspath__(self) -> str:
        return str(self.folder)

    def __truediv__(self, name: str) -> "Run":
        return Run(self.folder / name, self.key, self.cpu_seconds)

    def curve(self, metric: str) -> tuple[list[int], list[float]]:
        """The steps at which training logged `metric`, and its values."""
        lines = [line for line in read_metrics(self.folder) if line.get(metric) is not None]
        return [line["step"] for line in lines], [line[metric] for line in lines]


@dataclass
class Lab:
    folder: Path
    data: Sequence[str] = ()  # empty: the built-in corpus
    valid_data: Sequence[str] = ()
    precision: str | None = None  # of every training stage
    smoke: bool = False  # a few seconds in all, to test the wiring
    plot_format: PlotFormat = "png"  # of the report's plots
    costs: dict[str, Cost] = field(default_factory=dict)
    reads_text: bool = True
    only: Sequence[str] = ()  # those of the experiment's parts that were asked for; empty for all

    def pick(self, laptop: T, *, smoke: T) -> T:
        return smoke if self.smoke else laptop

    @property
    def seeds(self) -> Sequence[int]:
        return self.pick(SEEDS, smoke=SEEDS[:1])

    @functools.cached_property
    def corpora(self) -> tuple["Corpus", "Corpus"]:
        """The training and held-out text as bytes, split as the train scripts split it."""
        from ...utils.data import DataSettings, load_corpora
        from ...utils.tokenizer import ByteTokenizer

        return load_corpora(DataSettings(data=tuple(self.data), valid_data=tuple(self.valid_data)), ByteTokenizer())

    def train(self, stage: str, script: str, /, **flags: object) -> Run:
        """Run train/<script>.py into the folder `stage`, by default with `--preset demo` on the lab's data.

        `max_steps=9` becomes `--max-steps 9`, True a bare flag, False `--no-flag`, a list several values, None nothing.
        """
        folder = self.folder / stage
        shared = {"preset": "demo", "data": self.data, "valid_data": self.valid_data, "precision": self.precision}
        return self.script(stage, f"train/{script}.py", **{**shared, **flags, "output_dir": folder})

    def script(self, stage: str, path: str, /, *positional: object, **flags: object) -> Run:
        """Run a script such as "eval/passkey.py". Point its output at `lab.folder / stage`, the result's folder."""
        arguments = [*positional, *_as_arguments(flags)]
        argv = [_as_text(argument) for argument in arguments]
        module = importlib.import_module("longzoo." + path.removesuffix(".py").replace("/", "."))
        if not (self.folder / stage).exists():
            self._record_path(stage).unlink(missing_ok=True)

        def call() -> None:
            (self.folder / stage).mkdir(parents=True, exist_ok=True)
            module.main(argv)

        record = self._stage(stage, shlex.join(["python", path, *argv]), [path, arguments], call)
        return Run(self.folder / stage, record["key"], record["cpu_seconds"])

    def measure(self, stage: str, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> T:
        """Call `function` once and keep its result, which must be JSON: keys come back as text, tuples as lists.

        An argument is JSON, a path, a `Run`, this lab or a dataclass.
        """
        name = f"{function.__module__}.{function.__qualname__}"
        call = functools.partial(function, *arguments, **keywords)
        result: T = self._stage(stage, f"# calls {name}", [name, arguments, keywords], call)["result"]
        return result

    def plot(self, name: str, series: Mapping[str, Sequence[Any]], **labels: Any) -> Path:
        """`utils.plots.line_plot` into the lab's folder."""
        return self.plot_panels(name, [Panel(series, **labels)])

    def plot_panels(self, name: str, panels: Sequence[Panel]) -> Path:
        plot_panels(path := self.folder / f"{name}.{self.plot_format}", panels)
        return path

    def adopt_files(self) -> None:
        """Own what an earlier release's experiment left in the folder."""
        records = sorted((self.folder / "stages").rglob("*.json"))
        if records and self._read_record(str(records[0].relative_to(self.folder / "stages").with_suffix(""))):
            made = ("report.md", "held-out.bin", "train.jsonl", "valid.jsonl", "texts/*.bin", "configs/*/*")
            adopt(*records, *plots_in(self.folder), *(file for pattern in made for file in self.folder.glob(pattern)))

    def _stage(self, stage: str, command: str, identity: object, call: Callable[[], object]) -> dict[str, Any]:
        inputs = [identity, [corpus.fingerprint for corpus in self.corpora] if self.reads_text else []]
        key = hashlib.sha256(json.dumps(inputs, default=self._identify, sort_keys=True).encode()).hexdigest()[:16]
        record = self._read_record(stage)
        if record.get("key") != key or record["status"] != "finished":
            print(f"\n== {stage}: {command}", flush=True)
            record = self._attempt(stage, key, call, record)
        self.costs[stage] = Cost(stage, command, record["cpu_seconds"], record["hardware"], record["time_complete"])
        return record

    def _attempt(self, stage: str, key: str, call: Callable[[], object], earlier: dict[str, Any]) -> dict[str, Any]:
        continues = earlier.get("key") == key or (self.folder / stage / "checkpoints").exists()
        spent = earlier.get("cpu_seconds", 0.0) if continues else 0.0
        killed = continues and (earlier.get("status") == "running" or not earlier.get("time_complete", True))
        record = {
            "format_version": FORMAT_VERSION,
            "key": key,
            "status": "running",
            "cpu_seconds": spent,
            "time_complete": not killed,
            "hardware": describe_hardware(choose_device(None)),
        }
        write_json(self._record_path(stage), record)
        start = _cpu_seconds()
        record["status"] = "stopped"
        try:
            record |= {"result": json.loads(json.dumps(call())), "status": "finished"}
        finally:
            record["cpu_seconds"] = spent + _cpu_seconds() - start
            write_json(self._record_path(stage), spelled(record))
        return record

    def _identify(self, value: object) -> object:
        if isinstance(value, Run):
            return [value.key, self._identify(value.folder)]
        if isinstance(value, Path):
            return os.path.relpath(value, self.folder)  # the lab's folder may move
        if isinstance(value, Lab):
            return "lab"
        if hasattr(value, "__dataclass_fields__"):
            return vars(value)
        raise TypeError(f"a stage's argument must be JSON, a path, a Run or a dataclass, not {type(value).__name__}")

    def _record_path(self, stage: str) -> Path:
        return self.folder / "stages" / f"{stage}.json"

    def _read_record(self, stage: str) -> dict[str, Any]:
        path = self._record_path(stage)
        try:
            record = read_json(path)
        except FileNotFoundError:
            return {}
        except ValueError:
            record = None
        if not isinstance(record, dict) or record.get("format_version") != FORMAT_VERSION:
            raise UserError(f"{path} is damaged or from another version of longzoo; delete it to run that stage again")
        return record


def _as_arguments(flags: Mapping[str, object]) -> list[object]:
    arguments: list[object] = []
    for name, value in flags.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list | tuple):
            arguments += [f"--{flag}", *value] if value else []
        elif value is not None:
            arguments += [f"--{flag}", value]
    return arguments


def _as_text(argument: object) -> str:
    return os.fspath(argument) if isinstance(argument, os.PathLike) else str(argument)


def _cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system
