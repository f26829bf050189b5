"""Checking one record and turning it into ids. This is the work that is spread over processes."""

import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError
from ..tokenizer import Tokenizer
from .store import Block

FIELDS = ("token_ids", "input_ids", "text")  # ids first: a tokenized table often keeps its text
MASK, LABELS = "attention_mask", "labels"
_LABELS_IGNORED = f"its {LABELS} are not used: every token is trained on and scored, also where the label is -100"


class RecordError(Exception):
    """What is wrong with a record. The caller knows its file and line."""


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer | None  # None accepts ids only
    vocab_size: int
    field: str | None = None
    row_length: int | None = None  # if set, every record is exactly this many ids

    def dtype(self, is_text: bool) -> np.dtype[Any]:
        size = self.vocab_size
        if is_text and self.tokenizer:
            size = 256 if self.tokenizer.is_bytes else self.tokenizer.vocab_size
        return np.dtype("<u1" if size <= 1 << 8 else "<u2" if size <= 1 << 16 else "<u4")

    def for_text(self, where: str) -> Tokenizer:
        if self.row_length:
            raise UserError(f"{where} holds text, but rows of {self.row_length} token ids are expected")
        if self.tokenizer is None or not self.tokenizer.reads_text:
            raise UserError(f"{where} holds text; name a tokenizer with --tokenizer")
        return self.tokenizer

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.field,) if self.field else FIELDS

    def pick(self, record: Mapping[str, Any]) -> Any:
        """The record's text, or its ids without their padding."""
        names = self.fields
        if len(found := named(names, [key for key, value in record.items() if value is not None])) == 1:
            value, mask = record[found[0]], record.get(MASK)
            if mask is None or isinstance(value, str) or found[0] == LABELS:
                return value
            return _unpadded(value, mask)
        if found:
            raise RecordError(f"choose one of the fields {', '.join(map(repr, found))} with --text-field")
        problem = "is null" if any(name in record for name in names) else "is missing"
        present = ", ".join(repr(key[:40]) for key in list(record)[:12]) or "no fields"
        raise RecordError(f"the field {' or '.join(names)} {problem}; it has {present} (choose with --text-field)")

    def check_ids(self, value: Any) -> NDArray[Any]:
        if isinstance(value, list) and set(map(type, value)) <= {int}:
            value = np.array(value)  # of objects, if an id exceeds 64 bits
        elif not isinstance(value, np.ndarray) or value.dtype.kind not in "iu":
            raise RecordError(
                f"expected a list of whole numbers{'' if self.row_length else ' or text'}, not {_excerpt(value)}"
            )
        if self.row_length and len(value) != self.row_length:
            raise RecordError(f"the row has {len(value)} ids, not {self.row_length} (--seq-length plus one, unpadded)")
        for extreme in (value.max(), value.min()) if len(value) else ():
            if not 0 <= extreme < self.vocab_size:
                raise RecordError(
                    f"token id {int(extreme)} is outside the vocabulary of {self.vocab_size}; "
                    "use the tokenizer and model that the data was made for"
                )
        ids: NDArray[Any] = value.astype(self.dtype(is_text=False))
        return ids

    def encode(self, text: str, where: str) -> NDArray[Any]:
        tokenizer, dtype = self.for_text(where), self.dtype(is_text=True)
        try:
            data = text.encode()
        except UnicodeEncodeError as error:
            raise RecordError(f"the text holds half a surrogate pair, {text[error.start]!a}") from None
        if tokenizer.is_bytes:
            return np.frombuffer(data, dtype=dtype)
        return np.concatenate([np.empty(0, dtype), *(ids.astype(dtype) for ids in tokenizer.encode_stream([text]))])


Job = Callable[[Encoder], Block]


def named(wanted: Sequence[str], names: Collection[str]) -> list[str]:
    """The names that are the first of `wanted` to occur: as it is spelled, else in any case and without spaces."""
    for spelling in (str, lambda name: re.sub(r"[\s_-]", "", name).casefold()):
        for word in map(spelling, wanted):
            if found := [name for name in names if spelling(name) == word]:
                return found
    return []


def _unpadded(ids: Any, mask: Any) -> Any:
    if not isinstance(ids, list | np.ndarray):
        return ids
    is_list = isinstance(mask, list) and set(map(type, mask)) <= {int, bool, float}
    if not (is_list or (isinstance(mask, np.ndarray) and mask.dtype.kind in "iubf")) or len(mask) != len(ids):
        raise RecordError(f"{MASK} must hold a 0 or 1 for each of the {len(ids)} ids, not {_excerpt(mask)}")
    return ids[np.asarray(mask, bool)] if isinstance(ids, np.ndarray) else list(itertools.compress(ids, mask))


def _has_own_labels(record: Mapping[str, Any], ids: NDArray[Any]) -> bool:
    """Labels that repeat the ids ask for nothing but what is done anyway."""
    if (labels := record.get(LABELS)) is None:
        return False
    try:
        return not np.array_equal(ids, labels if record.get(MASK) is None else _unpadded(labels, record[MASK]))
    except RecordError:
        return True


def parse_line(line: str) -> dict[str, Any]:
    line = line.lstrip("\ufeff")  # joined files keep their BOMs
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise RecordError(f"broken JSON at column {error.colno} ({error.msg}); each line must be one object") from None
    except (ValueError, RecursionError) as error:
        raise RecordError(f"unreadable JSON ({str(error)[:60]})") from None
    if not isinstance(record, dict):
        raise RecordError(f"each line must be one JSON object, not {_excerpt(record)}")
    return record


def numbered_lines(first: int, text: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(text.split("\n"), first) if line.strip(" \t\ufeff"))


def convert_lines(origin: str, first: int, text: str, encoder: Encoder) -> Block:
    return _convert(origin, "line", numbered_lines(first, text), encoder)


def convert_records(
    origin: str, unit: str, records: list[tuple[int, dict[str, Any]]], field: str | None, encoder: Encoder
) -> Block:
    """`field` is a table's column, which is chosen once for all its rows."""
    block = _convert(origin, unit, records, replace(encoder, field=field or encoder.field))
    if field and not named(encoder.fields, [field]):
        return block._replace(notes=(*block.notes, f"its text is taken from the column {field!r} (--text-field)"))
    return block


def convert_piece(origin: str, context: str, piece: str, encoder: Encoder) -> Block:
    ids = encoder.for_text(origin).encode_piece(context, piece)
    return Block(ids.astype(encoder.dtype(is_text=True)), np.empty(0, np.int64), True, origin)


def _convert(origin: str, unit: str, items: Iterable[tuple[int, Any]], encoder: Encoder) -> Block:
    documents: list[NDArray[Any]] = []
    is_text = has_labels = False
    for number, item in items:
        where = f"{origin}, {unit} {number}"
        try:
            record = parse_line(item) if isinstance(item, str) else item
            value = encoder.pick(record)
            ids = encoder.encode(value, where) if isinstance(value, str) else encoder.check_ids(value)
            if documents and isinstance(value, str) != is_text:
                raise RecordError("text and token ids are mixed in one file; choose one with --text-field")
        except RecordError as error:
            raise UserError(f"{where}: {error}") from None
        is_text = isinstance(value, str)
        has_labels = has_labels or (not is_text and _has_own_labels(record, ids))
        documents.append(ids)
    ends = np.cumsum([len(ids) for ids in documents], dtype=np.int64)
    ids = np.concatenate(documents) if documents else np.empty(0, np.uint8)
    return Block(ids, ends, is_text, origin, (_LABELS_IGNORED,) * has_labels)


def _excerpt(value: Any) -> str:
    shown = repr(value[:8] if isinstance(value, list | bytes | str | np.ndarray) else value)
    return "null" if value is None else " ".join(shown[:60].split())
