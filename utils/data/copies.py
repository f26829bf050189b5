"""Keeping held-out documents, and every copy of them, out of training."""

import contextlib
import functools
import io
from collections.abc import Callable, Sequence

import numpy as np

from ...files import write_file
from ..errors import UserError
from .cache import cache_root, digest, locked, tell
from .corpus import Corpus
from .folders import some
from .matching import Originals
from .settings import DataSettings
from .streams import Selection

NOTHING = Selection.whole(np.empty(0, np.int64))
_ALWAYS_SEARCHED = 1 << 26  # tokens. What is found in a larger corpus is cached, for the other ranks and for a resume.


def without_copies(
    parts: Sequence[tuple[Corpus, Selection]],
    valid: Sequence[Corpus],
    settings: DataSettings,
    weights: Sequence[float] | None = None,
) -> list[Corpus]:
    """Each corpus without its selection, which is held out, and without copies of any selection or of `valid`.

    A corpus may come back empty. But if all that have a weight would, the copies stay, with a warning.
    """
    held_out = [*parts, *((own, Selection.whole(np.arange(own.document_count))) for own in valid)]
    if not any(len(selection.documents) for _, selection in held_out):
        return [corpus for corpus, _ in parts]
    originals = functools.cache(lambda: Originals(held_out))
    request = [[corpus.only(selection, "").fingerprint, corpus.eos_id] for corpus, selection in held_out]
    found = [_find(corpus, originals, request, settings) for corpus, _ in parts]
    rests = [corpus.without(own) for (corpus, _), own in zip(parts, found, strict=True)]
    if not any(len(rest) > 1 and weight for rest, weight in zip(rests, weights or [1] * len(rests), strict=True)):
        names = some([corpus.name for corpus, _ in parts], 3)
        cause = "is in both --data and --valid-data" if settings.valid_data else "only repeats what is held out"
        tell(f"warning: {names} {cause}, and is all there is to train on: the validation loss is not held out")
        return [corpus.without(held) for corpus, held in parts]
    tell_of_copies(sum(_count_copies(own, held) for (_, held), own in zip(parts, found, strict=True)))
    return rests


def tell_of_copies(count: int) -> None:
    if count:
        what = "1 document that repeats" if count == 1 else f"{count:,} documents that repeat"
        tell(f"Left out of training: {what} held-out text")


def _count_copies(found: Selection, held: Selection) -> int:
    """How many documents lose more than was held out of them."""
    unchanged = found.offsets[found.documents.searchsorted(held.documents)] == held.offsets
    return len(found.documents) - int(unchanged.sum())


def _find(corpus: Corpus, originals: Callable[[], Originals], request: object, settings: DataSettings) -> Selection:
    """What of `corpus` is held out or repeats what is. `request` tells these originals from others in the cache."""

    def search() -> Selection:
        documents, found = originals().find(corpus)
        return Selection(documents, originals().offsets[found])

    if len(corpus) <= _ALWAYS_SEARCHED:
        return search()
    file = cache_root(settings) / "copies" / digest([1, corpus.fingerprint, corpus.eos_id, request])
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(UserError):  # A prepared store must open without a writable cache.
            stack.enter_context(locked(file))
        with contextlib.suppress(OSError, ValueError, EOFError):
            return Selection(*np.load(file))
        selection = search()
        np.save(content := io.BytesIO(), np.stack(selection))
        with contextlib.suppress(OSError):
            write_file(file, content.getvalue())
        return selection
