"""A document as a model will get it, for people to read."""

import itertools

import numpy as np

from ..tokenizer import Tokenizer
from .corpus import Corpus

_MOST = 1 << 14  # tokens that are shown of one document


def preview(corpus: Corpus, index: int, tokenizer: Tokenizer | None) -> str:
    """A heading, then the document's text with each line labelled by whether the loss counts it.

    A line break in the text is also written as an escape, since a line also ends where the label changes.
    """
    start, stop = corpus.document_span(index)
    count = min(stop - start, _MOST)
    ids, ignored = corpus.read(start, count)[0], corpus.ignored(start, count)
    learned = f"{count - ignored.sum():,} learned" + (f" of the first {count:,}" if count < stop - start else "")
    lines = [f"Row {index + 1}: {stop - start:,} tokens, {learned}"]
    for first, last in itertools.pairwise([0, *np.flatnonzero(np.diff(ignored)) + 1, count]):
        text = tokenizer.spell(ids[first:last]) if tokenizer else " ".join(map(str, ids[first:last]))
        label = "context" if ignored[first] else "LEARNED"
        lines += [f"  {label} | {line}" for line in text.replace("\n", "\\n\n").removesuffix("\n").split("\n")]
    return "\n".join([*lines, ""])
