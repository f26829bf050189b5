"""The two split rules of earlier releases, which hold out the end of all the data and never look for copies.

They exist so that stored runs resume on the same tokens, so what they return must not change.
"""

import itertools
from collections.abc import Callable, Sequence

from .cache import tell
from .corpus import Corpus
from .holdout import held_out_size, start_of_end
from .settings import DataSettings
from .sources import Source, apart_from, once_each, repeats


def training_sources(sources: Sequence[Source], valid: Sequence[Source], settings: DataSettings) -> Sequence[Source]:
    """What is trained on beside the validation sources `valid`."""
    return sources if settings.split_rule == "end-with-repeats" else apart_from(sources, valid)


def hold_out(
    sources: Sequence[Source], read: Callable[[Sequence[Source]], Corpus], settings: DataSettings
) -> tuple[Corpus, Corpus]:
    """Under the rule `end`, a source that is listed twice is read once if the held-out end would reach into it."""
    if settings.split_rule == "end-with-repeats":
        return _cut(read(sources), settings)
    repeated = {source.name for source in repeats(sources)} if settings.holdout else set()
    end = list(itertools.takewhile(lambda source: source.name not in repeated, reversed(sources)))[::-1]
    if end:
        train, valid = _cut(corpus := read(sources), settings)
        if settings.holdout and corpus.stores[-1].name in {store.name for store in repeats(corpus.stores)}:
            sources, repeated = corpus.stores, {corpus.name}  # files, and the store that was made of them
        elif not repeated or len(read(end)) >= len(valid):
            return train, valid
    tell(f"warning: {min(repeated)} is listed twice but read once, to keep the held-out part out of training")
    return _cut(read(once_each(sources)), settings)


def _cut(corpus: Corpus, settings: DataSettings) -> tuple[Corpus, Corpus]:
    cut = start_of_end(corpus, held_out_size(corpus, settings))
    return corpus.part(0, cut), corpus.part(cut, len(corpus), f"held out from {corpus.name}")
