"""Dealing several sources into equally mixed chunks, and checking chunks that exist."""

import contextlib
import dataclasses
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....eval.chunks.files import MANIFEST
from ....files import publishing
from ....utils.data.cache import locked, tell
from ....utils.data.copies import tell_of_copies
from ....utils.data.corpus import Corpus
from ....utils.data.loading import progress_bar
from ....utils.data.matching import Originals
from ....utils.data.records import Encoder, RecordError, numbered_lines, parse_line
from ....utils.data.streams import Selection
from ....utils.data.text import Progress, read_lines
from ....utils.data.workers import run_in_order
from ....utils.errors import UserError
from ....utils.tokenizer import Tokenizer

MOST_VALID_ROWS = 102_400  # per source, as in Amber
_SHOWN = 20  # bad lines per file
_IDS_PER_JOB = 1 << 18


@dataclass(frozen=True)
class Share:
    """What becomes of one source."""

    rows_per_chunk: int
    valid_rows: int
    dropped_tokens: int  # copies of held-out documents, and what does not fill a row in every chunk


@dataclass(frozen=True)
class Deal:
    """Which rows of one source are held out, and which are dealt into chunks."""

    corpus: Corpus
    held: NDArray[np.int64]  # rows of `corpus`
    train: Corpus  # `corpus` without the documents that repeat one in a held-out row
    skipped: NDArray[np.int64]  # rows of `train` that have held-out tokens
    share: Share


def plan_deals(
    corpora: Mapping[str, Corpus], *, row_length: int, chunks: int, valid_rows: int | None, holdout: float, seed: int
) -> dict[str, Deal]:
    """Hold out random rows of each source. A copy of a document that such a row reaches into is not dealt."""
    held = []
    for at, corpus in enumerate(corpora.values()):
        rows, count = len(corpus) // row_length, valid_rows
        if count is None:
            count = min(MOST_VALID_ROWS, max(1, round(rows * holdout))) if holdout else 0
        if rows - count < chunks:
            raise UserError(
                f"{corpus.name} fills {rows} rows of {row_length} tokens, too few for {count} held out and one in "
                f"each of {chunks} chunks; lower --n-chunks, --seq-length or --valid-rows"
            )
        held.append(np.sort(np.random.default_rng([seed, at]).choice(rows, count, False)))

    def plan(copies: Sequence[NDArray[np.int64]]) -> dict[str, Deal]:
        own = zip(corpora.items(), held, copies, strict=True)
        return {name: _plan_deal(corpus, rows, left_out, row_length, chunks) for (name, corpus), rows, left_out in own}

    deals = plan(copies := _find_copies(list(corpora.values()), held, row_length))
    emptied = [deal.corpus.name for deal in deals.values() if not deal.share.rows_per_chunk]
    if len(emptied) == len(deals):
        tell(f"warning: {emptied[0]} only repeats what is held out, so the validation loss is not held out")
        return plan([own[:0] for own in copies])
    if emptied:
        raise UserError(
            f"without its copies of held-out documents, {emptied[0]} is too short for a row in each of {chunks} "
            "chunks; take it out of --data, or give --valid-rows 0"
        )
    tell_of_copies(sum(map(len, copies)))
    return deals


def _find_copies(
    corpora: Sequence[Corpus], held: Sequence[NDArray[np.int64]], row_length: int
) -> list[NDArray[np.int64]]:
    """For each corpus, the documents that equal another one that a held-out row reaches into."""
    if not any(map(len, held)):
        return [np.empty(0, np.int64) for _ in corpora]
    reached = []
    for corpus, rows in zip(corpora, held, strict=True):
        bounds = corpus.document_bounds()
        firsts, stops = (
            bounds.searchsorted(rows * row_length, "right") - 1,
            bounds.searchsorted((rows + 1) * row_length),
        )
        reached.append(np.unique(np.concatenate([*map(np.arange, firsts, stops)])))
    originals = Originals([(corpus, Selection.whole(own)) for corpus, own in zip(corpora, reached, strict=True)])
    found = [originals.find(corpus) for corpus in corpora]
    is_reached = [np.isin(documents, own) for (documents, _), own in zip(found, reached, strict=True)]
    # A document that is reached into keeps its other rows, unless one of its copies is reached into as well.
    counts = np.bincount(np.concatenate([equals[own] for (_, equals), own in zip(found, is_reached, strict=True)]))
    return [documents[~own | (counts[equals] > 1)] for (documents, equals), own in zip(found, is_reached, strict=True)]


def _plan_deal(
    corpus: Corpus, held: NDArray[np.int64], copies: NDArray[np.int64], row_length: int, chunks: int
) -> Deal:
    train, skipped = corpus.without(Selection.whole(copies)), held
    if len(copies):
        # Without the copies, what is left of a held-out row has moved, and may lie across two rows.
        bounds = corpus.document_bounds()
        gone = np.append(0, np.cumsum(bounds[copies + 1] - bounds[copies]))
        edges = np.stack([held, held + 1]) * row_length
        begun = bounds[copies].searchsorted(edges)  # how many copies begin before each edge
        starts, stops = np.maximum(edges, np.append(0, bounds[copies + 1])[begun]) - gone[begun]
        skipped = np.unique(np.stack([starts, stops - 1])[:, starts < stops] // row_length)
        skipped = skipped[skipped < len(train) // row_length]
    per_chunk = (len(train) // row_length - len(skipped)) // chunks
    dropped = len(corpus) - (per_chunk * chunks + len(held)) * row_length
    return Deal(corpus, held, train, skipped, Share(per_chunk, len(held), dropped))


def write_chunks(
    folder: Path,
    deals: Mapping[str, Deal],
    tokenizer: Tokenizer | None,
    *,
    row_length: int,
    chunks: int,
    seed: int,
    num_proc: int | None,
) -> None:
    """Write the held-out rows, and deal the rest round-robin. The folder appears whole or not at all."""

    def jobs(file: str, name: str, corpus: Corpus, rows: NDArray[np.int64]) -> Iterator[Any]:
        size = max(1, _IDS_PER_JOB // row_length)
        for first in range(0, len(rows), size):
            starts = rows[first : first + size] * row_length
            ids = np.stack([corpus.read(start, row_length)[0] for start in starts])
            ignored = np.stack([corpus.ignored(start, row_length) for start in starts]) if corpus.has_masks else None
            yield partial(_format_rows, file, name, ids, ignored)

    def all_jobs() -> Iterator[Any]:
        for name, deal in deals.items():
            yield from jobs(f"valid/{name}.jsonl", name, deal.corpus, deal.held)
        for chunk, (name, deal) in itertools.product(range(chunks), deals.items()):
            dealt = chunk + chunks * np.arange(deal.share.rows_per_chunk)
            yield from jobs(f"train/train_{chunk}.jsonl", name, deal.train, skip_rows(dealt, deal.skipped))

    manifest = {
        "format": "longzoo-chunks",
        "version": 2 if tokenizer and "splitting" in tokenizer.identity else 1,
        "seq_length": row_length - 1,
        "chunks": chunks,
        "seed": seed,
        "tokenizer": tokenizer and tokenizer.identity,
        "sources": {name: dataclasses.asdict(deal.share) for name, deal in deals.items()},
    }
    total = sum(len(deal.corpus) - deal.share.dropped_tokens for deal in deals.values())
    with locked(folder):
        refuse_used_folder(folder)
        with publishing(folder, folder=True) as draft, progress_bar("Writing chunks", total, "tokens") as bar:
            for name, content in tokenizer.files().items() if tokenizer else ():
                _append(draft / "tokenizer" / name, content)
            with contextlib.closing(run_in_order(all_jobs(), Encoder(None, 1), num_proc)) as results:
                for file, tokens, lines in results:
                    _append(draft / file, lines)
                    bar.update(tokens)
            (draft / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
            refuse_used_folder(folder)  # a rival that no lock held off may have been faster


def refuse_used_folder(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder; choose another --output-dir")


def skip_rows(indices: NDArray[np.int64], skipped: NDArray[np.int64]) -> NDArray[np.int64]:
    """The rows that have these indices when the sorted rows `skipped` are not counted."""
    return indices + np.searchsorted(skipped - np.arange(len(skipped)), indices, side="right")


def _format_rows(
    file: str, source: str, ids: NDArray[np.int64], ignored: NDArray[np.bool_] | None, _: Encoder
) -> tuple[str, int, bytes]:
    rows = [{"token_ids": row, "source": source} for row in ids.tolist()]
    if ignored is not None:
        rows = [row | {"labels": own} for row, own in zip(rows, np.where(ignored, -100, ids).tolist(), strict=True)]
    lines = (json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
    return file, ids.size, "".join(lines).encode()


def _append(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        file.write(content)


@dataclass
class Report:
    """One file's good rows by source, and its bad lines."""

    mix: Counter[str] = field(default_factory=Counter)
    bad: int = 0
    problems: list[str] = field(default_factory=list)  # the first few


def check_chunk(file: Path, encoder: Encoder, num_proc: int | None, progress: Progress | None = None) -> Report:
    report = Report()
    jobs: Iterator[Any] = (partial(_check_lines, str(file), *lines) for lines in read_lines(file, progress))
    try:
        for part in run_in_order(jobs, encoder, num_proc):
            report.mix += part.mix
            report.bad += part.bad
            report.problems = [*report.problems, *part.problems][:_SHOWN]
    except UserError as error:
        report.bad += 1
        report.problems.append(f"{error} (the rest of the file was not checked)")
    if not report.mix and not report.bad:
        report.bad, report.problems = 1, [f"{file} has no rows"]
    return report


def _check_lines(origin: str, first: int, text: str, encoder: Encoder) -> Report:
    report = Report()
    for number, line in numbered_lines(first, text):
        try:
            record = parse_line(line)
            encoder.check_ids(encoder.pick(record))
            report.mix[str(record.get("source") or "unnamed")] += 1
        except RecordError as error:
            report.bad += 1
            if len(report.problems) < _SHOWN:
                report.problems.append(f"{origin}, line {number}: {error}")
    return report
