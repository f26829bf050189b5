"""The rows that train/ramba_passkey.py trains and validates on. Each depends on the seed and its place alone."""

import numpy as np
import torch

from ....eval.scoring.held_out import spread
from ....eval.tasks.answers import mark_answers
from ....eval.tasks.haystack import Example, Ids, gather_text, one_window
from ....eval.tasks.needles import RULER_TASKS, Needles
from ....models.base import IGNORE, LanguageModel
from ....utils.data import Corpus
from ....utils.ranks import Ranks
from ....utils.tokenizer import Tokenizer
from ...trainer import Batch
from .settings import RambaSettings

TEXT, TASK, SHUFFLE, VALIDATION = range(4)  # independent streams of random numbers
LONGEST_ANSWER = 128  # keys aside


class Collator:
    def __init__(self, settings: RambaSettings, tokenizer: Tokenizer, train: Corpus, valid: Corpus) -> None:
        self.settings, self.tokenizer, self.train, self.valid = settings, tokenizer, train, valid
        self.needles = None if settings.task == "lm" else Needles(tokenizer, settings.key_length)
        if self.needles:  # so that a needle that cannot fit is refused now
            shortest = np.zeros(settings.seq_length - settings.answer_jitter, dtype=np.int64)
            for trial in range(len(RULER_TASKS)):
                self._plant(shortest, self._rng(TASK), trial, training=True)

    def batch(self, step: int, rows: range) -> Batch:
        s = self.settings
        inputs = np.zeros((len(rows), s.seq_length), dtype=np.int64)  # padding comes last, where nothing sees it
        targets, seeds = np.full_like(inputs, IGNORE), np.empty(len(rows), dtype=np.int64)
        weights = torch.ones(inputs.shape)
        for index, (row, ids) in enumerate(zip(rows, self._texts(step, rows), strict=True)):
            rng, prompt = self._rng(TASK, step, row), 0
            if self.needles:
                text = ids[: s.seq_length - rng.integers(s.answer_jitter + 1)]
                ids, prompt, _ = self._plant(text, rng, int(rng.integers(4)), training=True)
                weights[index, prompt - 1 :] = s.answer_weight
            inputs[index, : len(ids)], targets[index, : len(ids) - 1] = ids, ids[1:]
            if prompt and s.text_fraction < 1:
                targets[index, : prompt - 1][rng.random(prompt - 1) >= s.text_fraction] = IGNORE
            seeds[index] = rng.integers(2**31)
        extra = {"seeds": torch.from_numpy(seeds)} | ({} if s.answer_weight == 1 else {"weights": weights})
        return Batch(torch.from_numpy(inputs), torch.from_numpy(targets), extra=extra)

    def primer(self, step: int, rows: range) -> Batch:
        """Rows of two halves, the needle in one and the question filling the other, with a loss on the answer alone.

        A model that starts from random weights finds no gradient towards copying ten tokens out of a long row. It does
        for two out of a short one; so keys have two tokens at first, and reach their length a quarter of the way in.
        """
        s = self.settings
        growth = min(1.0, max(0.0, 6 * step / s.primer_steps - 0.5))
        length = round(2 * (s.key_length / 2) ** growth) + step % (s.primer_jitter + 1)
        needles = Needles(self.tokenizer, min(s.key_length, length))
        half, generators = needles.ending_length, [self._rng(TASK, step, row) for row in rows]
        examples = [needles.passkey(gather_text(self.train, 2 * half, rng), rng, before=half) for rng in generators]
        ids = torch.from_numpy(np.stack([example.ids for example in examples]))
        targets, start = torch.full_like(ids, IGNORE), examples[0].answer_start
        targets[:, start - 1 : -1] = ids[:, start:]
        seeds = torch.tensor([int(rng.integers(2**31)) for rng in generators])
        return Batch(ids, targets, extra={"seeds": seeds, "segment_size": torch.full_like(seeds, half)})

    def validate(self, model: LanguageModel, ranks: Ranks) -> dict[str, float]:
        """Answers on consecutive held-out windows, with needles at all depths whatever training used."""
        s, length = self.settings, self.settings.seq_length
        if self.needles is None or len(self.valid) == 0:
            return {}
        windows = spread(max(1, len(self.valid) // length), s.eval_tokens and s.eval_tokens // length)
        sums = torch.zeros(3, dtype=torch.float64)
        for share in ranks.deal(len(windows), s.rows_per_eval):
            examples = [self._held_out(windows[index or 0], index or 0) for index in share]
            # A fixed tail gives every rank the same calls, which a sharded model needs.
            marks = mark_answers(model, examples, length, tail=LONGEST_ANSWER + s.key_length)
            sums += torch.tensor(marks, dtype=torch.float64)[[index is not None for index in share]].sum(0)
        exact, last, loss = (ranks.sum(sums) / len(windows)).tolist()
        return {"eval_exact_match": exact, "eval_accuracy": last, "eval_answer_loss": loss}

    def _rng(self, stream: int, step: int = 0, row: int = 0) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, stream, step, row])

    def _texts(self, step: int, rows: range) -> list[Ids]:
        s, count = self.settings, self.settings.rows_per_step
        if s.enabling_ibs and self._rng(SHUFFLE, step).random() < s.reorg_prob:
            part = -(-s.seq_length // count)
            whole = np.stack([gather_text(self.train, count * part, self._rng(TEXT, step, r)) for r in range(count)])
            return [whole[:, row * part : (row + 1) * part].ravel()[: s.seq_length] for row in rows]
        draw = gather_text if self.needles else one_window
        return [draw(self.train, s.seq_length, self._rng(TEXT, step, row)) for row in rows]

    def _plant(self, text: Ids, rng: np.random.Generator, mixed: int, training: bool = False) -> Example:
        """`mixed` picks the task when RULER's are mixed."""
        assert self.needles is not None
        s = self.settings
        if s.task == "passkey" and training:
            for _ in range(s.decoys if len(text) >= self.needles.ending_length else 0):
                text = self.needles.decoy(text, rng)
            before = s.seq_length // s.segment_size - s.needle_margin
            return self.needles.passkey(text, rng, before=before, piece=s.needle_piece)
        if s.task == "passkey":
            return self.needles.passkey(text, rng)
        task = mixed % len(RULER_TASKS) if s.task_id < 0 else s.task_id
        return self.needles.ruler(RULER_TASKS[task], text, rng)

    def _held_out(self, window: int, index: int) -> Example:
        length, rng = self.settings.seq_length, self._rng(VALIDATION, row=window)
        short = len(self.valid) < length
        text = gather_text(self.valid, length, rng) if short else self.valid.read(window * length, length)[0]
        return self._plant(text, rng, index)
