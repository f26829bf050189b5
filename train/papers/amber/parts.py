"""Rows from one chunk after another, with a model saved after each, and validation by source."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.nn.functional import pad

from ....eval.chunks.held_out import ChunkSettings, HeldOut, score_sources
from ....eval.chunks.snapshots import list_snapshots, save_snapshot
from ....eval.scoring.held_out import score_metrics
from ....models.base import LanguageModel
from ....models.formats.checkpoint import list_checkpoints, step_of
from ....utils.errors import UserError
from ....utils.ranks import Ranks
from ....utils.shuffle import shuffled
from ....utils.tokenizer import Tokenizer
from ...trainer import Batch, Engine, ModelSettings, Rows, Validation
from ...trainer.lanes import read_rows
from ...trainer.parts import seeded_rng
from .chunks import RECORD, Chunks
from .timetable import Timetable


@dataclass(kw_only=True)
class RowSettings(ModelSettings, ChunkSettings):
    drop_remainder: bool = False
    """Leave out a chunk's last rows if they do not fill an update, as the original does."""
    mask_documents: bool | None = None
    """The documents in a row, told apart by their end token, do not attend to each other. By default only examples
    with loss masks are kept apart, by their own boundaries, since an end token may close each turn of a chat."""


class ChunkRows(Rows):
    honours_masks = thread_safe = True

    def __init__(self, chunks: Chunks, eos_id: int | None, settings: RowSettings, ranks: Ranks) -> None:
        self.chunks, self._eos_id, self._settings, self._ranks = chunks, eos_id, settings, ranks
        self.timetable = Timetable(chunks.rows, settings.rows_per_step, settings.drop_remainder)
        self._resets_examples = chunks.has_examples and settings.mask_documents is None
        saved = max(map(step_of, list_checkpoints(settings.folder)), default=0)
        ended = [snapshot.chunk + 1 for snapshot in list_snapshots(settings.folder)]  # their checkpoints may be gone
        chunks.check_unchanged(settings.folder, max([self.timetable.chunks_begun(saved), *ended]))
        if saved < min(self.available_steps(), settings.max_steps or math.inf):
            chunks.locate(self.timetable.place(saved + 1)[0], 0)  # converts it now, before any rank waits for another
        ranks.say(f"The first chunk ends, and ckpt_0 is saved, after update {self.timetable.last_steps[0]:,}")
        if self.timetable.dropped:
            ranks.say(f"warning: rows left out at the ends of chunks (--drop-remainder): {self.timetable.dropped:,}")

    def outputs(self) -> list[Path]:
        return [self._settings.folder / RECORD]

    def available_steps(self) -> int:
        return self.timetable.last_steps[-1]

    def batch(self, step: int, rows: range) -> Batch:
        s, (chunk, positions) = self._settings, self.timetable.place(step)
        seed = int(seeded_rng(s.seed, chunk).integers(2**62))
        order = shuffled(positions[rows.start : rows.stop], self.chunks.rows[chunk], seed)
        # A rank that has only filler rows opens the chunk too, so that all ranks stop together if it is faulty.
        corpus = self.chunks.locate(chunk, 0)[0]
        if corpus.has_masks and s.mask_documents is None and not self._resets_examples:
            raise UserError(
                "these chunks have loss masks, but do not say where each example starts. Give --mask-documents to "
                "start one after each end token, or --no-mask-documents to let them see each other"
            )
        starts = [self.chunks.locate(chunk, row)[1] for row in order]
        spans = [(corpus, start, start + s.seq_length + 1) for start in starts]
        batch = read_rows(spans + [(corpus, 0, 0)] * (len(rows) - len(spans)), s.seq_length, self._resets_examples)
        if not s.mask_documents:
            return batch
        ends: Any = batch.input_ids[:, :-1] == self._eos_id
        return Batch(batch.input_ids, batch.targets, pad(ends, (1, 0)))

    def after_update(self, step: int, engine: Engine, carry: Any) -> Mapping[str, float]:
        s, (chunk, _) = self._settings, self.timetable.place(step)
        tokens = self.timetable.rows_after(step) * s.seq_length
        self._ranks.on_main(lambda: self.chunks.record(s.folder))
        if not self.milestone(step):
            return {"chunk": chunk, "tokens": tokens}
        save_snapshot(engine.export, self._ranks, s.folder, chunk, step, tokens)
        return {"chunk": chunk, "tokens": tokens, "dropped_rows": self.chunks.rows[chunk] - self.timetable.used[chunk]}

    def milestone(self, step: int) -> bool:
        return step in self.timetable.last_steps


class BySource(Validation):
    def __init__(
        self, sources: Mapping[str, HeldOut], tokenizer: Tokenizer, settings: RowSettings, ranks: Ranks
    ) -> None:
        self._sources, self._tokenizer, self._settings, self._ranks = sources, tokenizer, settings, ranks

    def evaluate(self, step: int, model: LanguageModel) -> Mapping[str, float]:
        s = self._settings
        if not self._sources:
            return {}
        score, by_source = score_sources(
            model, self._sources, self._tokenizer, self._ranks, length=s.seq_length, most_tokens=s.eval_tokens,
            batch_size=s.rows_per_eval, mask_documents=s.mask_documents,
        )  # fmt: skip
        return score_metrics(score) | {f"eval_loss/{name}": own.loss for name, own in by_source.items()}
