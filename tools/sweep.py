"""Find out whether a model is better than a baseline: match their budgets, search the rates and run the seeds."""

import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from longzoo.files import claim
from longzoo.tools.sweeping.planning import Entrant, plan_sweep
from longzoo.tools.sweeping.report import Report, describe_plan, report_files
from longzoo.tools.sweeping.runs import Result, Run
from longzoo.tools.sweeping.search import Trial, tune
from longzoo.tools.sweeping.sweep_file import blaming, read_sweep
from longzoo.utils.cli import script
from longzoo.utils.command_line import parse
from longzoo.utils.errors import UserError
from longzoo.utils.flags import setting
from longzoo.utils.plots import PlotFormat
from longzoo.utils.ranks import Ranks
from longzoo.utils.text import encodable, printable

WIDENINGS = 3  # the most rates that are added to a model's grid


@dataclass(kw_only=True)
class Settings:
    """Call each model better than the first, worse or a tie, each at its best rate. The same command resumes.

    longzoo sweep sweep.yaml --output-dir runs/sweep

        settings: {data: books, seq_length: 128, max_steps: 200}  # any flags of train lm
        models:                                                   # the first is the baseline
          delta: {set: {layers: [gated_delta]}}
          mine: {import: my_layer.py, set: {layers: [mine]}}
        learning_rates: [1e-3, 3e-3, 1e-2]
        seeds: [0, 1, 2]
        match: flops                                              # or parameters, or tokens
    """

    file: Path = setting(positional=True)
    """The sweep, in YAML, TOML or JSON."""
    output_dir: Path | None = None
    """Gets the tables, the figures and, in runs/, a folder for each run. Default: runs/<the file's name>."""
    import_: tuple[Path, ...] = ()
    """Python files to run first, for every model."""
    plot_format: PlotFormat = "png"
    """The kind of file that the figures are saved as. Each has its numbers beside it, as CSV."""
    print_commands: bool = False
    """Train nothing, but print the commands of the runs that can start now, one to a line. Repeat it when they have
    ended. Once no run is left, it prints none and writes the results."""
    dry_run: bool = False
    """Only check the file, and print each model's parameters, tokens and FLOPs."""


class Waiting(Exception):
    """A model's search cannot go on until these runs have ended."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = runs


def results_of(trials: Sequence[Trial], entrant: Entrant, home: Path, trains: bool) -> list[Result]:
    runs = [Run(entrant, trial, home) for trial in trials]
    for run in runs if trains else ():
        if run.result() is None:
            run.train()
    results = [run.result() for run in runs]
    if unfinished := [run for run, result in zip(runs, results, strict=True) if result is None]:
        raise Waiting(unfinished)
    return [result for result in results if result]


@script
def main(argv: Sequence[str] | None = None) -> None:
    s = parse(Settings, argv)
    if Ranks.detect().world_size > 1:
        raise UserError("a sweep is one process; to give each run several, launch the lines of --print-commands")
    folder = (s.output_dir or Path("runs", s.file.stem)).expanduser()
    models, grid = read_sweep(s.file.expanduser(), s.import_)
    with blaming(str(s.file)):
        entrants = plan_sweep(models, grid.match, folder / "runs")
    stream = sys.stderr if s.print_commands else sys.stdout  # the standard output is then for the commands alone

    def say(text: str) -> None:
        print(encodable(printable(text)), file=stream, flush=True)

    say(describe_plan(entrants))
    if s.dry_run:
        return
    claim(*report_files(folder, s.plot_format), inputs=[s.file])

    results, commands = [], list[str]()
    for entrant in entrants:
        run = functools.partial(results_of, entrant=entrant, home=folder / "runs", trains=not s.print_commands)
        try:
            tuned = tune(run, lambda result: result.validation_loss, grid.learning_rates, grid.seeds, WIDENINGS)
            results.append((entrant, tuned))
        except Waiting as waiting:
            commands += [own.command() for own in waiting.runs]
    if commands:
        commands = list(dict.fromkeys(commands))
        print("\n".join(commands))
        say(f"Runs to start now: {len(commands)}. When they have ended, repeat this command.")
        return
    report = Report(results, grid)
    report.write(folder, s.plot_format)
    say(f"\n{report.describe()}\nThe tables and figures are in {folder}")


if __name__ == "__main__":
    main()
