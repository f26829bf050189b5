"""How many examples the rows of a run divide. What follows a cut is learned without the example's beginning."""

import numpy as np

from .corpus import Corpus
from .mixture import sources_of


def resets_documents(data: Corpus, asked: bool | None) -> bool:
    """Whether each document starts from the zero state. Unless the user has said, examples with loss masks do."""
    return data.has_masks if asked is None else asked


def describe_cuts(data: Corpus, size: int, stride: int | None) -> str:
    """For `data` with loss masks, in rows of `size` tokens that start every `stride`, or that are packed if None."""
    bounds = [own.document_bounds() for own in sources_of(data).values() or [data] if own.has_masks]
    starts, stops = np.concatenate([own[:-1] for own in bounds]), np.concatenate([own[1:] for own in bounds])
    too_long = stops - starts > size
    text = (
        f"{too_long.sum():,} of {len(starts):,} examples are cut because they are longer than --seq-length allows "
        f"({size:,} tokens); the longest has {(stops - starts).max():,}"
    )
    if stride and (across := (stops > starts // stride * stride + size)[~too_long].sum()):
        text += f". Another {across:,} are cut where a row ends"
    return f"warning: {text}" if too_long.any() else text
