"""Dealing several sources into equally mixed chunks, and checking chunks that exist."""

import contextlib
import dataclasses
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....eval.chunks.files import MANIFEST
from ....files import publishing
from ....utils.data.cache import locked
from ....utils.data.corpus import Corpus
from ....utils.data.loading import progress_bar
from ....utils.data.records import Encoder, RecordError, numbered_lines, parse_line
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
    dropped_tokens: int  # what does not fill a row in every chunk


def plan_share(corpus: Corpus, row_length: int, chunks: int, valid_rows: int | None, holdout: float) -> Share:
    rows = len(corpus) // row_length
    if valid_rows is None:
        valid_rows = min(MOST_VALID_ROWS, max(1, round(rows * holdout))) if holdout else 0
    if rows - valid_rows < chunks:
        raise UserError(
            f"{corpus.name} fills {rows} rows of {row_length} tokens, too few for {valid_rows} held out and one in "
            f"each of {chunks} chunks; lower --n-chunks, --seq-length or --valid-rows"
        )
    per_chunk = (rows - valid_rows) // chunks
    return Share(per_chunk, valid_rows, len(corpus) - (per_chunk * chunks + valid_rows) * row_length)


def write_chunks(
    folder: Path,
    sources: Mapping[str, tuple[Corpus, Share]],
    tokenizer: Tokenizer | None,
    *,
    row_length: int,
    chunks: int,
    seed: int,
    num_proc: int | None,
) -> None:
    """Hold out random rows of each source and deal the rest round-robin. The folder appears whole or not at all."""
    held = {
        name: np.sort(np.random.default_rng([seed, at]).choice(len(corpus) // row_length, share.valid_rows, False))
        for at, (name, (corpus, share)) in enumerate(sources.items())
    }

    def jobs(file: str, name: str, rows: NDArray[np.int64]) -> Iterator[Callable[[Encoder], tuple[str, int, bytes]]]:
        corpus, size = sources[name][0], max(1, _IDS_PER_JOB // row_length)
        for first in range(0, len(rows), size):
            starts = rows[first : first + size] * row_length
            ids = np.stack([corpus.read(start, row_length)[0] for start in starts])
            ignored = np.stack([corpus.ignored(start, row_length) for start in starts]) if corpus.has_masks else None
            yield partial(_format_rows, file, name, ids, ignored)

    def all_jobs() -> Iterator[Any]:
        for name, rows in held.items():
            yield from jobs(f"valid/{name}.jsonl", name, rows)
        for chunk, (name, (_, share)) in itertools.product(range(chunks), sources.items()):
            dealt = chunk + chunks * np.arange(share.rows_per_chunk)
            yield from jobs(f"train/train_{chunk}.jsonl", name, skip_rows(dealt, held[name]))

    manifest = {
        "format": "longzoo-chunks",
        "version": 2 if tokenizer and "splitting" in tokenizer.identity else 1,
        "seq_length": row_length - 1,
        "chunks": chunks,
        "seed": seed,
        "tokenizer": tokenizer and tokenizer.identity,
        "sources": {name: dataclasses.asdict(share) for name, (_, share) in sources.items()},
    }
    total = sum(len(corpus) - share.dropped_tokens for corpus, share in sources.values())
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
