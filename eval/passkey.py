"""Passkey recall by length and depth, for any causal model."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from longzoo.eval.tasks.answers import check_reads, mark_answers
from longzoo.eval.tasks.haystack import gather_text
from longzoo.eval.tasks.needles import Needles
from longzoo.eval.tasks.prose import recalls, write_prompt
from longzoo.eval.tasks.trials import TrialSettings, batches, percent, print_row, write_results
from longzoo.files import claim
from longzoo.models.base import LanguageModel
from longzoo.models.limits import MAX_LENGTH
from longzoo.utils.cli import script
from longzoo.utils.command_line import parse
from longzoo.utils.data import Corpus, load_corpus
from longzoo.utils.errors import UserError
from longzoo.utils.flags import setting
from longzoo.utils.plots import heat_map, plot_files
from longzoo.utils.text import printable
from longzoo.utils.tokenizer import Tokenizer

__all__ = ["Cell", "main", "measure"]

DEPTHS = tuple(tenth / 10 for tenth in range(11))
ALIASES = {"base_model": "model", "m": "model", "num_tests": "trials", "vocab_dir": "tokenizer"}


@dataclass(kw_only=True)
class Settings(TrialSettings):
    """Hide a key at each depth of rows of each length, and count how often the model gives all of it back."""

    form: Literal["ids", "text"] | None = None
    """ids: random ids in --data, as RAMba is trained. text: a number among dull sentences, as LongMamba is tested.
    Default: text with --max-tokens or --interval, else ids."""
    depths: tuple[float, ...] = DEPTHS
    """Where the key is, from 0 (first) to 1 (just before the question)."""
    max_tokens: int | None = setting(None, at_least=1, at_most=MAX_LENGTH)
    """Instead of --lengths, the multiples of --interval up to this (default 32768)."""
    interval: int | None = setting(None, at_least=1, at_most=MAX_LENGTH)
    """The step between those lengths (default 2000)."""
    key_length: int = setting(10, at_least=1, at_most=MAX_LENGTH)
    """Tokens in a key of the ids form."""
    output_dir: Path = Path("runs/passkey")
    """Gets passkey.json, the plot passkey.png and its numbers, passkey.csv."""

    def resolved(self) -> "Settings":
        if not all(0 <= depth <= 1 for depth in self.depths):
            raise UserError(f"--depths are shares from 0 to 1, not {' '.join(map(str, self.depths))}")
        lengths: Sequence[int] = sorted(set(self.lengths))
        if stepped := bool(self.max_tokens or self.interval):
            step, most = self.interval or 2000, self.max_tokens or 32768
            if not 1 <= len(lengths := range(step, most + 1, step)) <= 10_000:
                raise UserError(f"--interval {step} makes {len(lengths)} lengths up to {most}; use 1 to 10,000")
        form = self.form or ("text" if stepped else "ids")
        if form == "text" and self.data:
            raise UserError("the text form writes its own filler; drop --data, or use --form ids")
        return dataclasses.replace(self, lengths=tuple(lengths), depths=tuple(sorted(set(self.depths))), form=form)


@dataclass(frozen=True)
class Cell:
    length: int
    depth: float
    trials: int
    hits: int  # of the whole key
    last_token_hits: int | None  # of its last token given the others, RAMba's measure; None in the text form
    mean_tokens: float  # the length of its rows, which in the text form is a little under `length`

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"exact_match": self.hits / self.trials}


def measure(
    model: LanguageModel,
    tokenizer: Tokenizer,
    corpus: Corpus | None,
    length: int,
    depth: float,
    trials: int,
    *,
    key_length: int = 10,
    seed: int = 0,
    batch_size: int | None = None,
    slice_length: int = 4096,
) -> Cell:
    """One cell, in the ids form with text from `corpus`, or in the text form if that is None.

    Every trial of every cell has its own key and text, which do not depend on the batch size or on the model.
    """
    check_reads(model, length)

    def generators() -> Iterator[np.random.Generator]:
        return (np.random.default_rng([seed, length, round(depth * 1e6), trial]) for trial in range(trials))

    if corpus is None:
        hits = tokens = 0
        for prompts in batches((write_prompt(tokenizer, length, depth, r) for r in generators()), length, batch_size):
            hits += sum(recalls(model, tokenizer, prompts, slice_length))
            tokens += sum(len(prompt.ids) for prompt in prompts)
        return Cell(length, depth, trials, hits, None, tokens / trials)
    needles = Needles(tokenizer, key_length)
    examples = (needles.passkey(gather_text(corpus, length, rng), rng, depth=depth) for rng in generators())
    marks = [m for batch in batches(examples, length, batch_size) for m in mark_answers(model, batch, slice_length)]
    return Cell(length, depth, trials, int(sum(m.exact for m in marks)), int(sum(m.last for m in marks)), length)


def draw(picture: Path, s: Settings, cells: Sequence[Cell]) -> None:
    shares, errors = np.reshape([percent(cell.hits, cell.trials) for cell in cells], (len(s.lengths), -1, 2)).T
    heat_map(
        picture,
        shares,
        errors=errors,
        columns=s.lengths,
        rows=[round(100 * depth, 9) for depth in s.depths],
        xlabel="length (tokens)",
        ylabel="depth of the key (%)",
        label="whole key recalled (%)",
        title=Path(s.model).name,
        limits=(0, 100),
    )


@script
def main(argv: Sequence[str] | None = None) -> None:
    s = parse(Settings, argv, ALIASES).resolved()
    s.check()
    model, tokenizer = s.open_model()
    results, picture = s.output_dir / "passkey.json", s.output_dir / f"passkey.{s.plot_format}"
    claim(results, *plot_files(picture), inputs=s.named_files)
    corpus = load_corpus(s, tokenizer, vocab_size=model.vocab_size, evaluation=True) if s.form == "ids" else None
    details = {"form": s.form} | ({} if corpus is None else {"data": corpus.name, "key_length": s.key_length})
    options = {name: getattr(s, name) for name in ("key_length", "seed", "batch_size", "slice_length")}

    width = max(6, len(str(s.trials)) + 2)
    print(f"Whole keys recalled in {s.trials} trials ({s.form} form), by length and depth")
    print_row("tokens", (f"{100 * depth:.3g}%" for depth in s.depths), width)
    cells: list[Cell] = []
    for length in s.lengths:
        row = [measure(model, tokenizer, corpus, length, depth, s.trials, **options) for depth in s.depths]
        print_row(f"{length:,}", (str(cell.hits) for cell in row), width)
        cells += row
        write_results(results, s, details, cells)  # now, so that an interruption keeps the lengths that are done
    draw(picture, s, cells)
    share = sum(cell.hits for cell in cells) / (len(cells) * s.trials)
    print(printable(f"Exact match {share:.1%}. Wrote {results} and {picture}"))


if __name__ == "__main__":
    main()
