"""How many bytes of text each token of a corpus stands for: what bits per byte divides by."""

import codecs
import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ...utils.data import Corpus
from ...utils.errors import UserError
from ...utils.tokenizer import ByteTokenizer, Tokenizer

NO_TEXT = -1  # the size of a token whose loss is not the text's, such as the end token after a document
_BLOCK = 1 << 20


class TokenSource(Protocol):
    def read(self, start: int, length: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]: ...


def ignored_in(source: Any, start: int, length: int) -> NDArray[np.bool_]:
    """A source need not have loss masks."""
    return source.ignored(start, length) if hasattr(source, "ignored") else np.zeros(length, np.bool_)


def size_table(token_bytes: NDArray[np.integer[Any]]) -> NDArray[np.int64]:
    """The last entry serves every id that the tokenizer lacks."""
    return np.append(np.where(token_bytes > 0, token_bytes, NO_TEXT), NO_TEXT)


class Measured:
    """Tokens, measured by their spelling, less the space that a tokenizer may put before a document."""

    estimated = True

    def __init__(self, source: TokenSource, tokenizer: Tokenizer) -> None:
        self._source, self._tokenizer = source, tokenizer

    def read(self, start: int, length: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        return self._source.read(start, length)

    def ignored(self, start: int, length: int) -> NDArray[np.bool_]:
        return ignored_in(self._source, start, length)

    def sizes(self, start: int, length: int) -> NDArray[np.int64]:
        tokenizer, behind = self._tokenizer, min(1, start)
        ids, opens = self.read(start - behind, length + behind)
        sizes = size_table(tokenizer.token_bytes).take(ids, mode="clip")
        if tokenizer.reads_text and tokenizer.to_bytes(tokenizer.encode("a")).startswith(b" "):
            opens[1:] |= (ids[:-1] == tokenizer.bos_id) | (ids[:-1] == tokenizer.eos_id)
            for at in np.flatnonzero(opens):
                sizes[at] -= tokenizer.to_bytes(ids[at : at + 1]).startswith(b" ")
        return sizes[behind:]


class _BesideText(Measured):
    """Measured against the text itself, since normalisers and unknown tokens leave no trace of what they replace."""

    estimated = False

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, text: Corpus, twins: Sequence[int]) -> None:
        super().__init__(corpus, tokenizer)
        self._corpus, self._text, self._twins = corpus, text, twins
        self._done = np.zeros(corpus.document_count, np.bool_)
        with tempfile.TemporaryFile() as file:
            self._sizes = np.memmap(file, np.int32, "w+", shape=len(corpus))

    def sizes(self, start: int, length: int) -> NDArray[np.int64]:
        for document in range(self._corpus.document_at(start), self._corpus.document_at(start + length - 1) + 1):
            if not self._done[document]:
                self._measure(document)
                self._done[document] = True
        return np.array(self._sizes[start : start + length], np.int64)

    def _measure(self, document: int) -> None:
        twin = self._twins[document]
        (start, stop), (first, last) = self._corpus.document_span(document), self._text.document_span(twin)
        own, total, unspelt = self._sizes[start:stop], 0, 0
        for at in range(start, stop, _BLOCK):
            own[at - start : at - start + _BLOCK] = sizes = super().sizes(at, min(_BLOCK, stop - at))
            total, unspelt = total + sizes.clip(0).sum(), unspelt + (sizes == NO_TEXT).sum()
        ended = self._tokenizer.eos_id is not None
        if total == last - first and unspelt == ended:  # the tokens spell the text
            return
        own, done, total = own[: len(own) - ended], 0, 0
        for context, piece in self._tokenizer.cut(_decoded(self._text, twin)):
            ids, sizes = self._tokenizer.measure_piece(context, piece)
            if done + len(ids) > len(own) or not np.array_equal(ids, self.read(start + done, len(ids))[0]):
                self.estimated = True
                return
            own[done : done + len(ids)] = sizes
            done, total = done + len(ids), total + sizes.sum()
        own[-1:] += last - first - total  # what no token covers, such as white space at the end


def measure_text(corpus: Corpus, tokenizer: Tokenizer, read: Callable[[Tokenizer], Corpus]) -> Measured:
    """`read` gave `corpus` for `tokenizer`. Where it can give the same documents as bytes, sizes are exact."""
    if corpus.is_text and not tokenizer.is_bytes and not corpus.has_masks:
        with contextlib.suppress(UserError):  # a prepared store keeps its tokens alone
            text = read(ByteTokenizer(eos_id=None))
            twins: Sequence[int] = range(text.document_count)
            if len(twins) > corpus.document_count:  # a document that gives no token is not stored
                twins = [twin for twin in twins if any(map(len, tokenizer.encode_stream(_decoded(text, twin))))]
            if len(twins) == corpus.document_count:
                return _BesideText(corpus, tokenizer, text, twins)
    return Measured(corpus, tokenizer)


def _decoded(text: Corpus, document: int) -> Iterator[str]:
    start, stop = text.document_span(document)
    blocks = (text.read(at, min(_BLOCK, stop - at))[0] for at in range(start, stop, _BLOCK))
    return codecs.iterdecode((block.astype(np.uint8).tobytes() for block in blocks), "utf-8", "replace")
