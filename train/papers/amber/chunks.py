"""Training data in chunks: which rows each update sees, and which are held out."""

import itertools
import math
import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ....eval.chunks.files import Census, Converter, chunks_home, find_chunk_files, read_manifest, take_census
from ....eval.chunks.held_out import ChunkSettings, HeldOut, corpus_and_held_out, held_out_from_files
from ....files import write_json
from ....models.formats.json_file import read_json
from ....utils.data import Corpus
from ....utils.data.cuts import describe_cuts
from ....utils.errors import UserError
from ....utils.tokenizer import Tokenizer
from .mixing import skip_rows

AMBER_CHUNKS = 360
_UPDATES_PER_CHUNK = 50  # the least that a corpus is cut into unasked
RECORD = "chunks_seen.json"


class Chunks(ABC):
    """A chunk is a list of rows, each `seq_length + 1` ids."""

    rows: list[int]  # in each chunk
    held_out: dict[str, HeldOut]  # by source
    census: list[Census]  # tells whether a chunk has changed
    description: str
    typical: Corpus | None  # data of the same kind that is open already
    has_examples = False  # whether its rows are cut from a stream of examples with loss masks
    _recorded: Sequence[Census] = ()

    @abstractmethod
    def locate(self, chunk: int, row: int) -> tuple[Corpus, int]:
        """The corpus that holds a row, and where the row starts."""

    def check_unchanged(self, run_folder: Path, begun: int) -> None:
        """A run's first `begun` chunks must be as they were. Later ones may have been mended or added."""
        if not begun or not (run_folder / RECORD).is_file():
            return
        for chunk, was in enumerate(read_json(run_folder / RECORD)["chunks"][:begun]):
            if chunk >= len(self.census) or Census(*was) != self.census[chunk]:
                raise UserError(
                    f"{run_folder} holds a different run: the training data has changed in chunk {chunk}, which it has "
                    "trained on.\nRepeat its command on its data to resume it, or choose another --output-dir."
                )

    def record(self, run_folder: Path) -> None:
        if self.census != self._recorded:
            write_json(run_folder / RECORD, {"format": 1, "chunks": self.census})
            self._recorded = list(self.census)


class ChunkFiles(Chunks):
    """Files `train_{c}.jsonl`. The next one is converted while the present one is trained on."""

    def __init__(
        self, files: list[Path], settings: ChunkSettings, tokenizer: Tokenizer, vocab_size: int, looks_ahead: bool
    ) -> None:
        if (settings.n_chunks or 0) > len(files):
            raise UserError(f"--n-chunks is {settings.n_chunks}, but {files[-1]} is the last of {len(files)}")
        made_with = read_manifest(chunks_home(files)).get("tokenizer")
        if made_with and tokenizer.reads_text and not tokenizer.matches(made_with):
            raise UserError(f"{files[0].parent} was made with the tokenizer {made_with['name']}, not {tokenizer.name}")
        self._files, self._settings, self._looks_ahead = files[: settings.n_chunks], settings, looks_ahead
        self._converter = Converter(settings, vocab_size, settings.seq_length + 1)
        self._open: tuple[int, Corpus] | None = None
        self.census = self._take_census(self._files)
        self.rows = [census.rows for census in self.census]
        if 0 in self.rows:
            raise UserError(f"{files[self.rows.index(0)]} has no rows; fill it, or stop before it with --n-chunks")
        self.held_out = held_out_from_files(files, settings, tokenizer, vocab_size)
        self._skipped = np.array([row for held in self.held_out.values() for row in held.picked or ()], np.int64)
        self.typical = next((held.corpus for held in self.held_out.values()), None)
        self.rows[0] -= len(self._skipped)
        self.description = f"{files[0].parent}: {len(self._files)} chunks, {sum(self.rows):,} rows"
        if len(self._skipped):
            self.description += f", and {len(self._skipped):,} rows of {files[0].name} held out"

    def locate(self, chunk: int, row: int) -> tuple[Corpus, int]:
        if self._open is None or self._open[0] != chunk:
            self._open = chunk, self._enter(chunk)
        size = self._settings.seq_length + 1
        return self._open[1], size * (row if chunk else int(skip_rows(np.array(row), self._skipped)))

    def _enter(self, chunk: int) -> Corpus:
        file, expected = self._files[chunk], self.census[chunk].rows
        corpus = self._converter.open(file)
        if corpus.document_count != expected:
            given = self._settings.train_examples_per_chunk
            remedy = "leave out --train-examples-per-chunk" if given else "it has changed, so run the command again"
            raise UserError(f"{file} has {corpus.document_count:,} rows, not {expected:,}; {remedy}")
        self.census[chunk] = self._take_census([file])[0]  # it may have been mended since the start
        if self._looks_ahead and chunk + 1 < len(self._files):
            self._converter.start(self._files[chunk + 1])
        first_spare = 1 if len(self._skipped) else 0  # validation goes on reading rows held out of chunk 0
        if self._looks_ahead and chunk > first_spare and not self._settings.keep_converted:
            shutil.rmtree(self._converter.cached_at(self._files[chunk - 1]), ignore_errors=True)
        return corpus

    def _take_census(self, files: list[Path]) -> list[Census]:
        if rows := self._settings.train_examples_per_chunk:
            return [Census(rows, f"{file.stat().st_size} bytes") for file in files]
        return take_census(files, self._settings)


class CorpusChunks(Chunks):
    """Any other data, cut into rows that are dealt so that every chunk samples the whole corpus evenly."""

    def __init__(self, settings: ChunkSettings, tokenizer: Tokenizer, vocab_size: int, rows_per_step: int) -> None:
        self._corpus, self.held_out = corpus_and_held_out(settings, tokenizer, vocab_size)
        self._size, self.typical, self.has_examples = settings.seq_length + 1, self._corpus, self._corpus.has_masks
        total = self._total = len(self._corpus) // self._size
        count, each = settings.n_chunks, settings.train_examples_per_chunk
        if total < (count or 1) * (each or 1):
            raise UserError(
                f"{self._corpus.name} fills {total:,} rows of {self._size} tokens, too few for {count or 1} chunks of "
                f"{each or 1}; give more --data, or lower --seq-length, --n-chunks or --train-examples-per-chunk"
            )
        if count:
            self.rows = [each or len(range(chunk, total, count)) for chunk in range(count)]
        else:
            each = each or rows_per_step * max(_UPDATES_PER_CHUNK, math.ceil(total / AMBER_CHUNKS / rows_per_step))
            self.rows = [min(each, total - first) for first in range(0, total, each)]
        self._firsts = [0, *itertools.accumulate(self.rows)]
        # Steps of the golden ratio visit every row once, and any run of them is spread evenly.
        self._stride = next(n for n in itertools.count(round(total * 0.6180339887)) if math.gcd(n, total) == 1)
        self.census = [Census(rows, self._corpus.fingerprint) for rows in self.rows]
        self.description = (
            f"{self._corpus.description}; {len(self.rows)} chunks take {sum(self.rows):,} of its {total:,} rows"
        )
        if self._corpus.has_masks:
            self.description += f"\n{describe_cuts(self._corpus, self._size, self._size)}"

    def locate(self, chunk: int, row: int) -> tuple[Corpus, int]:
        return self._corpus, (self._firsts[chunk] + row) * self._stride % self._total * self._size


def open_chunks(
    settings: ChunkSettings, tokenizer: Tokenizer, vocab_size: int, rows_per_step: int, looks_ahead: bool
) -> Chunks:
    if files := find_chunk_files(settings):
        if settings.data_weights:
            raise UserError(f"--data-weights cannot change the mix of the chunks in {files[0].parent}; leave it out")
        return ChunkFiles(files, settings, tokenizer, vocab_size, looks_ahead)
    return CorpusChunks(settings, tokenizer, vocab_size, rows_per_step)
