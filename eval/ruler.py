"""Four retrieval tasks in the style of RULER, by length, for any causal model."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from longzoo.eval.tasks.answers import check_reads, mark_answers
from longzoo.eval.tasks.haystack import gather_text
from longzoo.eval.tasks.needles import RULER_TASKS, Needles
from longzoo.eval.tasks.trials import TrialSettings, batches, percent, print_row, write_results
from longzoo.files import claim
from longzoo.models.base import LanguageModel
from longzoo.utils.cli import script
from longzoo.utils.command_line import parse
from longzoo.utils.data import Corpus, load_corpus
from longzoo.utils.errors import UserError
from longzoo.utils.flags import setting
from longzoo.utils.plots import line_plot, plot_files
from longzoo.utils.text import printable
from longzoo.utils.tokenizer import Tokenizer

__all__ = ["Cell", "main", "measure"]

ALIASES = {"m": "model", "checkpoint_path": "model", "max_seq_len": "lengths", "vocab_dir": "tokenizer"}


@dataclass(kw_only=True)
class Settings(TrialSettings):
    """Score RULER's tasks in text from --data. A hit needs every token of the answer right."""

    task_id: tuple[Literal[0, 1, 2, 3], ...] = (0, 1, 2, 3)
    """0: single needle, 1: multi-query, 2: variable tracking, 3: frequent words."""
    trials: int = 20
    """Fresh trials for each task and length."""
    key_length: int = setting(7, at_least=1)
    """Tokens in the single needle's key."""
    output_dir: Path = Path("runs/ruler")
    """Gets ruler.json, the plot ruler.png and its numbers, ruler.csv."""


@dataclass(frozen=True)
class Cell:
    task: str
    length: int
    trials: int
    hits: int

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"accuracy": self.hits / self.trials}


def measure(
    model: LanguageModel,
    tokenizer: Tokenizer,
    corpus: Corpus,
    task: str,
    length: int,
    trials: int,
    *,
    key_length: int = 7,
    seed: int = 0,
    batch_size: int | None = None,
    slice_length: int = 4096,
) -> Cell:
    """`task` is single, multi-query, variable-tracking or frequent-words."""
    if task not in RULER_TASKS:
        raise UserError(f"there is no task {task!r}; choose from {', '.join(RULER_TASKS)}")
    check_reads(model, length)
    needles = Needles(tokenizer, key_length)
    generators = (np.random.default_rng([seed, length, RULER_TASKS.index(task), trial]) for trial in range(trials))
    examples = (needles.ruler(task, gather_text(corpus, length, rng), rng) for rng in generators)
    marks = (m for batch in batches(examples, length, batch_size) for m in mark_answers(model, batch, slice_length))
    return Cell(task, length, trials, int(sum(mark.exact for mark in marks)))


@script
def main(argv: Sequence[str] | None = None) -> None:
    s = parse(Settings, argv, ALIASES)
    s.check()
    tasks, lengths = [RULER_TASKS[number] for number in sorted(set(s.task_id))], sorted(set(s.lengths))
    model, tokenizer = s.open_model()
    results, picture = s.output_dir / "ruler.json", s.output_dir / f"ruler.{s.plot_format}"
    claim(results, *plot_files(picture), inputs=s.named_files)
    corpus = load_corpus(s, tokenizer, vocab_size=model.vocab_size, evaluation=True)
    options = {name: getattr(s, name) for name in ("key_length", "seed", "batch_size", "slice_length")}

    print(f"Right answers in {s.trials} trials")
    print_row("tokens", tasks, 19)
    cells: list[Cell] = []
    for length in lengths:
        row = [measure(model, tokenizer, corpus, task, length, s.trials, **options) for task in tasks]
        print_row(f"{length:,}", (str(cell.hits) for cell in row), 19)
        cells += row
        write_results(results, s, {"data": corpus.name, "key_length": s.key_length}, cells)
    shares = {task: [percent(cell.hits, cell.trials) for cell in cells if cell.task == task] for task in tasks}
    lines = {task: (lengths, *zip(*shares[task], strict=True)) for task in tasks}
    line_plot(picture, lines, xlabel="length (tokens)", ylabel="right answers (%)", logx=True)
    print(printable(f"Wrote {results} and {picture}"))


if __name__ == "__main__":
    main()
