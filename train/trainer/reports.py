"""What a finished causal model shows: its loss by position, and a sample."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...eval.scoring.rows import Row, position_buckets, score_rows
from ...files import write_json
from ...models.base import LanguageModel
from ...models.generation import generate
from ...utils.data import Corpus
from ...utils.data.cuts import resets_documents
from ...utils.plots import Line, line_plot, plot_files
from ...utils.ranks import Ranks
from ...utils.tokenizer import Tokenizer
from ..config.settings import TrainSettings
from .parts import Part


class LossByPosition(Part):
    """Held-out loss by position in rows of up to `length` tokens, as loss_by_position.json and a plot.

    Every range of positions scores the same tokens, in rows that start earlier and earlier. Otherwise the curve would
    mostly show which passages are hard.
    """

    MOST_TOKENS = 2**16  # for each range, unless one row has more

    def __init__(
        self, data: Corpus, tokenizer: Tokenizer, settings: TrainSettings, length: int, resets: bool | None = None
    ) -> None:
        self._data, self._tokenizer, self._settings = data, tokenizer, settings
        self._length, self._resets = length, resets_documents(data, resets)

    def outputs(self) -> list[Path]:
        numbers = self._settings.folder / "loss_by_position.json"
        return [numbers, *plot_files(numbers.with_suffix(f".{self._settings.plot_format}"))]

    def finish(self, load: Callable[[], LanguageModel]) -> None:
        s, (numbers, picture, _) = self._settings, self.outputs()
        if len(valid := self._data) < 2:
            return
        length = min(self._length, len(valid) - 1)
        buckets = position_buckets(length, first=4) if length > 1 else [(1, 2)]
        # Each token is read twice for each range. That is to cost no more than a twentieth of the training.
        affordable = 3 * self.total_steps * s.rows_per_step * s.row_length // (40 * len(buckets))
        begin = buckets[-1][0]
        end = min(len(valid), begin + max(length, min(affordable, self.MOST_TOKENS, s.eval_tokens or affordable)))
        scores, piece = [], s.segment_length
        for first, stop in buckets:
            starts = range(begin - first, end - first, stop - first)
            rows = (Row(valid, at, min(end, at + stop), scored_from=first, resets=self._resets) for at in starts)
            size = max(s.rows_per_eval * piece // min(stop, piece), 1)
            tally = score_rows(load(), rows, self._tokenizer.token_bytes, batch_size=size, slice_length=piece)
            scores.append(tally.score())
        table = [
            {"first": first, "stop": stop, "loss": score.loss, "loss_error": score.loss_error, "tokens": score.tokens}
            for (first, stop), score in zip(buckets, scores, strict=True)
        ]
        write_json(numbers, table)
        middles = [math.sqrt(first * stop) for first, stop in buckets]
        line = Line(middles, [score.loss for score in scores], [score.loss_error for score in scores])
        line_plot(
            picture,
            {f"the same {scores[0].tokens:,} held-out tokens": line},
            xlabel="position (tokens since the state was zero)",
            ylabel="loss (nats per token)",
            logx=True,
            marks={"training window": s.seq_length},
        )


class Sample(Part):
    """Prints `length` tokens that continue a held-out passage, after the passage's last few in brackets."""

    def __init__(self, data: Corpus, tokenizer: Tokenizer, ranks: Ranks, length: int, seed: int) -> None:
        self._data, self._tokenizer, self._ranks, self._length, self._seed = data, tokenizer, ranks, length, seed

    def finish(self, load: Callable[[], LanguageModel]) -> None:
        valid, tokenizer = self._data, self._tokenizer
        if len(valid) < 2 or not self._length or not tokenizer.reads_text:
            return
        model, middle = load(), len(valid) // 2
        half = (model.max_length or 2**30) // 2 or 1
        prompt = valid.read(middle, min(256, half, len(valid) - middle))[0].tolist()
        banned = [
            *range(tokenizer.vocab_size, model.vocab_size),
            *([] if tokenizer.eos_id is None else [tokenizer.eos_id]),
        ]
        options: Any = dict(temperature=0.8, top_p=0.95, seed=self._seed, banned_ids=banned)
        [new] = generate(model, [prompt], min(self._length, half), **options)
        self._ranks.say(f"Sample:\n[{tokenizer.decode(prompt[-48:])}]{tokenizer.decode(new)}\n")
