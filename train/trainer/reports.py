"""What a finished causal model shows: its loss by position, and a sample."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...eval.scoring.held_out import tile
from ...eval.scoring.rows import position_buckets, score_rows
from ...files import write_json
from ...models.base import LanguageModel
from ...models.generation import generate
from ...utils.plots import line_plot
from .parts import Part
from .recipe import Recipe


class LossByPosition(Part[Any]):
    """Streams held-out rows of `length` tokens, and writes loss_by_position.png and .json."""

    def __init__(self, recipe: Recipe[Any], length: int, resets: bool = False) -> None:
        super().__init__(recipe)
        self._length, self._resets = length, resets

    def outputs(self) -> list[Path]:
        return [self.settings.folder / f"loss_by_position.{kind}" for kind in ("json", "png")]

    def finish(self, load: Callable[[], LanguageModel]) -> None:
        s, valid, (numbers, picture) = self.settings, self.recipe.valid_data, self.outputs()
        if len(valid) < 2:
            return
        tiles = [row for row in tile(valid, self._length, 16 * self._length, self._resets) if row.scored_from == 1]
        buckets = position_buckets(len(tiles[0]) - 1) if len(tiles[0]) > 2 else [(1, 2)]
        scores = score_rows(
            load(), tiles, self.recipe.tokenizer.token_bytes, buckets, slice_length=s.seq_length
        ).scores()
        table = [
            {"first": first, "stop": stop, "loss": score.loss, "loss_error": score.loss_error, "tokens": score.tokens}
            for (first, stop), score in zip(buckets, scores, strict=True)
        ]
        write_json(numbers, table)
        middles = [math.sqrt(first * stop) for first, stop in buckets]
        line_plot(
            picture,
            {f"held out, {len(tiles)} rows": (middles, [score.loss for score in scores])},
            xlabel="position (tokens since the state was zero)",
            ylabel="loss (nats per token)",
            logx=True,
            marks={"training window": s.seq_length},
        )


class Sample(Part[Any]):
    """Prints `length` tokens that continue a held-out passage, after the passage's last few in brackets."""

    def __init__(self, recipe: Recipe[Any], length: int) -> None:
        super().__init__(recipe)
        self._length = length

    def finish(self, load: Callable[[], LanguageModel]) -> None:
        valid, tokenizer = self.recipe.valid_data, self.recipe.tokenizer
        if len(valid) < 2 or not self._length or not tokenizer.reads_text:
            return
        model, middle = load(), len(valid) // 2
        half = (model.max_length or 2**30) // 2 or 1
        prompt = valid.read(middle, min(256, half, len(valid) - middle))[0].tolist()
        banned = [
            *range(tokenizer.vocab_size, model.vocab_size),
            *([] if tokenizer.eos_id is None else [tokenizer.eos_id]),
        ]
        options: Any = dict(temperature=0.8, top_p=0.95, seed=self.settings.seed, banned_ids=banned)
        [new] = generate(model, [prompt], min(self._length, half), **options)
        self.recipe.say(f"Sample:\n[{tokenizer.decode(prompt[-48:])}]{tokenizer.decode(new)}\n")
