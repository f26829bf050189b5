"""Rows from one chunk after another, with a model saved after each, and validation by source."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.nn.functional import pad

from ....eval.chunks.held_out import ChunkSettings, score_sources
from ....eval.chunks.snapshots import list_snapshots, refuse_foreign_snapshots, save_snapshot
from ....eval.scoring.held_out import score_metrics
from ....models.base import LanguageModel
from ....models.formats.checkpoint import list_checkpoints, step_of
from ....utils.data import Corpus
from ....utils.errors import UserError
from ....utils.shuffle import shuffled
from ...trainer import Batch, Engine, ModelSettings, Recipe, Rows, Validation
from ...trainer.lanes import read_rows
from .chunks import RECORD, open_chunks
from .timetable import Timetable


@dataclass(kw_only=True)
class RowSettings(ModelSettings, ChunkSettings):
    drop_remainder: bool = False
    """Leave out a chunk's last rows if they do not fill an update, as the original does."""
    mask_documents: bool = False
    """Packed documents do not attend to each other."""


class ChunkRows(Rows[RowSettings]):
    thread_safe = True

    def outputs(self) -> list[Path]:
        return [self.settings.folder / RECORD]

    def prepare(self) -> None:
        s, model, tokenizer, say = self.settings, self.recipe.plan.model, self.recipe.tokenizer, self.recipe.say
        refuse_foreign_snapshots(s.folder)
        if s.mask_documents and tokenizer.eos_id is None:
            raise UserError("--mask-documents finds documents by their end token; name a --tokenizer that has one")
        self.chunks = open_chunks(s, tokenizer, model.vocab_size, s.rows_per_step, self.ranks.local_rank == 0)
        self.timetable = Timetable(self.chunks.rows, s.rows_per_step, s.drop_remainder)
        saved = max(map(step_of, list_checkpoints(s.folder)), default=0)
        ended = [snapshot.chunk + 1 for snapshot in list_snapshots(s.folder)]  # their checkpoints may be gone
        self.chunks.check_unchanged(s.folder, max([self.timetable.chunks_begun(saved), *ended]))
        if saved < min(self.available_steps(), s.max_steps or math.inf):  # converted before any rank waits for another
            self.chunks.locate(self.timetable.place(saved + 1)[0], 0)
        say(f"Training on {self.chunks.description}")
        say(f"The first chunk ends, and ckpt_0 is saved, after update {self.timetable.last_steps[0]:,}")
        if self.timetable.dropped:
            say(f"warning: rows left out at the ends of chunks (--drop-remainder): {self.timetable.dropped:,}")
        if not self.chunks.held_out:
            say("warning: nothing is held out, so there is no validation loss; give --valid-data")
        if not tokenizer.reads_text:
            say("warning: the models will be saved without a tokenizer; name one with --tokenizer")

    def fingerprints(self) -> dict[str, str]:
        return {"validation data": " ".join(held.fingerprint for held in self.chunks.held_out.values())}

    def typical_data(self) -> Corpus | None:
        return self.chunks.typical

    def planned_steps(self) -> int | None:
        s = self.settings
        if s.dry_run and not s.max_steps and s.n_chunks and s.train_examples_per_chunk:
            rows = [s.train_examples_per_chunk] * s.n_chunks
            return Timetable(rows, s.rows_per_step, s.drop_remainder).last_steps[-1]
        return s.max_steps

    def available_steps(self) -> int:
        return self.timetable.last_steps[-1]

    def batch(self, step: int, rows: range) -> Batch:
        chunk, positions = self.timetable.place(step)
        order = shuffled(
            positions[rows.start : rows.stop], self.chunks.rows[chunk], int(self.recipe.rng(chunk).integers(2**62))
        )
        corpus, length = self.chunks.locate(chunk, 0)[0], self.settings.seq_length  # a rank of filler meets its faults
        spans = [(corpus, start, start + length + 1) for _, start in (self.chunks.locate(chunk, row) for row in order)]
        batch = read_rows(spans + [(corpus, 0, 0)] * (len(rows) - len(spans)), length, resets=False)
        if not self.settings.mask_documents:
            return batch
        ends: Any = batch.input_ids[:, :-1] == self.recipe.tokenizer.eos_id
        return Batch(batch.input_ids, batch.targets, pad(ends, (1, 0)))

    def after_update(self, step: int, engine: Engine, carry: Any) -> Mapping[str, float]:
        s, (chunk, _) = self.settings, self.timetable.place(step)
        tokens = self.timetable.rows_after(step) * s.seq_length
        self.ranks.on_main(lambda: self.chunks.record(s.folder))
        if not self.milestone(step):
            return {"chunk": chunk, "tokens": tokens}
        save_snapshot(engine.export, self.ranks, s.folder, chunk, step, tokens)
        return {"chunk": chunk, "tokens": tokens, "dropped_rows": self.chunks.rows[chunk] - self.timetable.used[chunk]}

    def milestone(self, step: int) -> bool:
        return step in self.timetable.last_steps


class BySource(Validation[RowSettings]):
    def __init__(self, recipe: Recipe[Any], rows: ChunkRows) -> None:
        super().__init__(recipe)
        self._rows = rows

    def evaluate(self, step: int, model: LanguageModel) -> Mapping[str, float]:
        s = self.settings
        if not self._rows.chunks.held_out:
            return {}
        score, by_source = score_sources(
            model, self._rows.chunks.held_out, self.recipe.tokenizer, self.ranks, length=s.seq_length,
            most_tokens=s.eval_tokens, batch_size=s.rows_per_eval, mask_documents=s.mask_documents,
        )  # fmt: skip
        return score_metrics(score) | {f"eval_loss/{name}": own.loss for name, own in by_source.items()}
