"""Reproduce a paper's claim at laptop scale, or compare all the models, and write a Markdown report."""

import importlib
import pkgutil
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from longzoo.files import claim, write_file
from longzoo.tools import experiments
from longzoo.tools.experiments.findings import format_report
from longzoo.tools.experiments.lab import Experiment, Lab
from longzoo.utils.cli import script
from longzoo.utils.command_line import parse
from longzoo.utils.errors import UserError
from longzoo.utils.flags import setting
from longzoo.utils.plots import PlotFormat


@dataclass(frozen=True)
class Settings:
    """Train, evaluate, and write a report that sets a paper's claim beside our measurement. Run it again to resume."""

    paper: str = setting(positional=True)
    """mamba, ramba, ramba_reader (text and recall in one model), amber, d3pm, megabyte or induction. Also compare (all
    models at equal FLOPs), mixers (parity and associative recall), recall (exact gradients), conversion, and int8
    (the error of 8-bit weights)."""
    scale: Literal["laptop", "paper", "smoke"] = "laptop"
    """paper prints the full-size commands and checks them without training; smoke only tests the wiring."""
    only: tuple[str, ...] = ()
    """Of mixers: run only these tasks (parity, mqar) or these mixers, as in --only parity kda slstm. Of conversion:
    gated_delta, kda, window or million."""
    data: tuple[str, ...] = ()
    """Training text. Default: the built-in corpus."""
    valid_data: tuple[str, ...] = ()
    """Held-out text. Default: a part of --data."""
    precision: Literal["fp32", "bf16-mixed"] | None = None
    """Of training. bf16-mixed is faster on a CPU that has bfloat16 instructions."""
    output_dir: Path | None = None
    """Default: runs/reproduce-<paper>."""
    plot_format: PlotFormat = "png"
    """The kind of file that the report's plots are saved as. Each has its numbers beside it, as CSV."""


def find_experiments() -> dict[str, Experiment]:
    names = [module.name for module in pkgutil.iter_modules(experiments.__path__)]
    modules = {name: importlib.import_module(f"{experiments.__name__}.{name}") for name in names}
    return {name: module.EXPERIMENT for name, module in modules.items() if hasattr(module, "EXPERIMENT")}


def load_experiment(name: str) -> Experiment:
    if name in {module.name for module in pkgutil.iter_modules(experiments.__path__)}:
        found = getattr(importlib.import_module(f"{experiments.__name__}.{name}"), "EXPERIMENT", None)
        if isinstance(found, Experiment):
            return found
    raise UserError(f"there is no experiment {name!r}; choose from {', '.join(find_experiments())}")


def check_paper_commands(experiment: Experiment) -> None:
    """Print each full-size command. A training command also resolves its settings and plans its model."""
    if not experiment.paper_commands:
        raise UserError(f"'{experiment.title}' has no larger scale; leave out --scale")
    for command in experiment.paper_commands:
        print(f"\n$ {command}", flush=True)
        words = shlex.split(command)
        for place, word in enumerate(words):
            if word.startswith("train/") and word.endswith(".py"):
                importlib.import_module(f"longzoo.train.{Path(word).stem}").main([*words[place + 1 :], "--dry-run"])
                break


def run_experiment(experiment: Experiment, settings: Settings) -> None:
    smoke = settings.scale == "smoke"
    folder = settings.output_dir or Path("runs", f"reproduce-{settings.paper}{'-smoke' if smoke else ''}")
    lab = Lab(folder, settings.data, settings.valid_data, settings.precision, smoke, settings.plot_format)
    lab.reads_text, setting = experiment.reads_text, f"Scale: {settings.scale}."
    if unknown := [name for name in settings.only if name not in experiment.parts]:
        remedy = f"choose from {', '.join(experiment.parts)}" if experiment.parts else "leave out --only"
        raise UserError(f"{settings.paper} has no part {unknown[0]!r}; {remedy}")
    if settings.only:
        lab.only, setting = settings.only, f"{setting} Only: {', '.join(settings.only)}."
    if lab.reads_text:
        setting += " Corpus: {:,} bytes for training and {:,} held out.".format(*map(len, lab.corpora))
    elif settings.data or settings.valid_data:
        raise UserError(f"{settings.paper} generates its rows; leave out --data and --valid-data")
    lock = FileLock(folder / "reproduce.lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UserError(
            f"another `longzoo reproduce` is writing {folder}; wait, or choose another --output-dir"
        ) from None
    except OSError as error:
        raise UserError(f"--output-dir {folder} can't be written: {error.strerror}") from None
    try:
        lab.adopt_files()
        claim(folder / "report.md")
        findings = experiment.run(lab)
    finally:
        lock.release()
    if smoke:
        setting += " This scale only tests the wiring: its figures and verdict mean nothing."
    report = format_report(experiment.title, setting, findings, list(lab.costs.values()), folder)
    write_file(folder / "report.md", report)
    print(f"\nVerdict at this scale: {findings.verdict}. {findings.reason}\nReport: {folder / 'report.md'}")


@script
def main(argv: Sequence[str] | None = None) -> None:
    settings = parse(Settings, argv)
    experiment = load_experiment(settings.paper)
    if settings.scale == "paper":
        check_paper_commands(experiment)
    else:
        run_experiment(experiment, settings)


if __name__ == "__main__":
    main()
