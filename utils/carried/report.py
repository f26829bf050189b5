"""What a finished model shows: its loss far beyond the training window, and a sample."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

from ...models.base import LanguageModel
from ...models.generation import generate
from ..data import Corpus
from ..plots import line_plot
from ..scoring import Row, position_buckets, score_rows
from ..tokenizer import Tokenizer


def plot_loss_by_position(
    folder: Path, model: LanguageModel, rows: Sequence[Row], tokenizer: Tokenizer, window: int
) -> None:
    """Stream held-out rows of equal length, and write loss_by_position.png and .json."""
    tiles = [row for row in rows if row.scored_from == 1]
    buckets = position_buckets(len(tiles[0]) - 1) if len(tiles[0]) > 2 else [(1, 2)]
    scores = score_rows(model, tiles, tokenizer.token_bytes, buckets, slice_length=window).scores()
    table = [
        {"first": first, "stop": stop, "loss": score.loss, "loss_error": score.loss_error, "tokens": score.tokens}
        for (first, stop), score in zip(buckets, scores, strict=True)
    ]
    (folder / "loss_by_position.json").write_text(json.dumps(table, indent=2) + "\n")
    middles = [math.sqrt(first * stop) for first, stop in buckets]
    line_plot(
        folder / "loss_by_position.png",
        {f"held out, {len(tiles)} rows": (middles, [score.loss for score in scores])},
        xlabel="position (tokens since the state was zero)",
        ylabel="loss (nats per token)",
        logx=True,
        marks={"training window": window},
    )


def sample_text(model: LanguageModel, corpus: Corpus, tokenizer: Tokenizer, length: int, seed: int) -> str:
    """The model's continuation of a held-out passage, after the passage's last few tokens in brackets."""
    middle = len(corpus) // 2
    prompt = corpus.read(middle, min(256, len(corpus) - middle))[0].tolist()
    banned = [*range(tokenizer.vocab_size, model.vocab_size), *([] if tokenizer.eos_id is None else [tokenizer.eos_id])]
    [new] = generate(model, [prompt], length, temperature=0.8, top_p=0.95, seed=seed, banned_ids=banned)
    return f"[{tokenizer.decode(prompt[-48:])}]{tokenizer.decode(new)}"
