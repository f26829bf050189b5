"""Checking one record and turning it into ids. This is the work that is spread over processes."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError
from ..tokenizer import Tokenizer
from .chat import Chat
from .conversation import Conversation, is_conversation, is_given
from .examples import Completion, is_rejected, read_example
from .fields import FIELDS, LABELS, LOSS_MASKS, MASK, example_fields, is_prose, named
from .spans import encode_with_spans
from .store import Block

_LABELS_IGNORED = f"its {LABELS} are not used, as they are not its ids with -100 in places"
_REJECTED = "its rows with a false label or a weight of 0 are left out"
_UNANSWERED = "it has examples with no answer, which nothing is learned from"
_NO_ENDS = np.empty(0, np.int64)


class RecordError(Exception):
    """What is wrong with a record. The caller knows its file and line."""


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer | None  # None accepts ids only
    vocab_size: int
    field: str | None = None
    row_length: int | None = None  # if set, every record is exactly this many ids
    chat: Chat | None = None
    masks: bool = True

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

    def read(self, record: Mapping[str, Any], where: str) -> Block:
        """A record as a document."""
        filled = [key for key, value in record.items() if isinstance(value, str) or is_given(value)]
        values = {name: record[name] for name in example_fields(filled, self.field)} or {"": self.pick(record)}
        if self.chat and self.field and not is_prose(self.field) and is_conversation(values.get("")):
            values = {self.field: values[""]}  # which may be a conversation written out in a string
        try:
            example = read_example(values, record, has_template=self.chat is not None)
            if example is not None and self.masks and is_rejected(record):
                return Block(np.empty(0, np.uint8), _NO_ENDS, False, where, (_REJECTED,))
        except ValueError as error:
            raise RecordError(str(error)) from None
        if example is not None:
            return self._read_example(example, where)
        [value] = values.values()
        if isinstance(value, str):
            return Block(self._without_end(self.encode(value, where), where), _NO_ENDS, True, where)
        block = Block(self.check_ids(value), _NO_ENDS, False, where)
        return _with_masks(block, record) if self.masks else block

    def _read_example(self, example: Completion | Conversation, where: str) -> Block:
        tokenizer, is_text = self.for_text(where), isinstance(example, Completion)
        if isinstance(example, Completion):
            text = example.prompt + example.answer
            spans = [(len(example.prompt), len(text))]
        elif not example.messages:
            text, spans = "", []
        elif self.chat is None:
            raise RecordError(
                f"the tokenizer {tokenizer.name} has no chat template; give --chat-template chatml or a file"
            )
        else:
            try:
                text, spans = self.chat.read(example)
            except ValueError as error:
                raise RecordError(str(error)) from None
        _as_utf8(text)
        ids, learned = encode_with_spans(tokenizer, text, spans)
        if is_text:
            ids = self._without_end(ids, where)
            learned = learned[: len(ids)]
            if tokenizer.adds_bos and not tokenizer.is_bytes and len(ids) and ids[0] != tokenizer.bos_id:
                ids, learned = np.insert(ids, 0, tokenizer.bos_id or 0), np.insert(learned, 0, False)  # as for a prompt
        notes = (_UNANSWERED,) if self.masks and len(ids) and not learned.any() else ()
        return Block(
            ids.astype(self.dtype(is_text)), _NO_ENDS, is_text, where, notes, ~learned & self.masks, not is_text
        )

    def _without_end(self, ids: NDArray[Any], where: str) -> NDArray[Any]:
        """Text gets its end token as it is read, so one that the record spells out would be doubled."""
        tokenizer = self.for_text(where)
        return ids[:-1] if len(ids) and not tokenizer.is_bytes and ids[-1] == tokenizer.eos_id else ids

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
        data = _as_utf8(text)
        if tokenizer.is_bytes:
            return np.frombuffer(data, dtype=dtype)
        return np.concatenate([np.empty(0, dtype), *(ids.astype(dtype) for ids in tokenizer.encode_stream([text]))])


Job = Callable[[Encoder], Block]


def _as_utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise RecordError(f"the text holds half a surrogate pair, {text[error.start]!a}") from None


def _with_masks(block: Block, record: Mapping[str, Any]) -> Block:
    """A row of ids, with what its labels and its loss masks leave out."""
    padding, ignored = record.get(MASK), []
    for name in LOSS_MASKS:
        if is_given(mask := record.get(name)):
            flags = _as_flags(name, mask, len(block.ids if padding is None else padding))
            ignored.append(~(flags if padding is None else _unpadded(flags, padding)))
    if is_given(labels := record.get(LABELS)):
        notes: tuple[str, ...] = (_LABELS_IGNORED,)
        with contextlib.suppress(RecordError, ValueError):
            labels = np.asarray(labels if padding is None else _unpadded(labels, padding))
            if labels.shape == block.ids.shape and ((labels == block.ids) | (labels == -100)).all():
                notes = ()
                ignored.append(labels == -100)
        block = block._replace(notes=notes)
    return block._replace(ignored=np.logical_or.reduce(ignored)) if ignored else block


def _as_flags(name: str, mask: Any, count: int) -> NDArray[np.bool_]:
    is_list = isinstance(mask, list) and set(map(type, mask)) <= {int, bool, float}
    if not (is_list or (isinstance(mask, np.ndarray) and mask.dtype.kind in "iubf")) or len(mask) != count:
        raise RecordError(f"{name} must hold a 0 or 1 for each of the {count} ids, not {_excerpt(mask)}")
    return np.asarray(mask, np.bool_)


def _unpadded(ids: Any, mask: Any) -> Any:
    if not isinstance(ids, list | np.ndarray):
        return ids
    flags = _as_flags(MASK, mask, len(ids))
    return ids[flags] if isinstance(ids, np.ndarray) else list(itertools.compress(ids, mask))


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
    return Block(ids.astype(encoder.dtype(is_text=True)), _NO_ENDS, True, origin)


def _convert(origin: str, unit: str, items: Iterable[tuple[int, Any]], encoder: Encoder) -> Block:
    documents: list[Block] = []
    notes: dict[str, None] = {}
    for number, item in items:
        where = f"{origin}, {unit} {number}"
        try:
            last = encoder.read(parse_line(item) if isinstance(item, str) else item, where)
            notes |= dict.fromkeys(last.notes)
            if not len(last.ids):
                continue
            documents.append(last)
            if last.content != documents[0].content:
                kinds = " and ".join(sorted((last.content, documents[0].content)))
                raise RecordError(f"{kinds} are mixed in one file; choose one with --text-field")
        except RecordError as error:
            raise UserError(f"{where}: {error}") from None
    if not documents:
        return Block(np.empty(0, np.uint8), _NO_ENDS, False, origin, tuple(notes))
    masks = (np.zeros(len(own.ids), np.bool_) if own.ignored is None else own.ignored for own in documents)
    return documents[0]._replace(
        ids=np.concatenate([own.ids for own in documents]),
        ends=np.cumsum([len(own.ids) for own in documents], dtype=np.int64),
        origin=origin,
        notes=tuple(notes),
        ignored=np.concatenate(list(masks)) if any(own.ignored is not None for own in documents) else None,
    )


def _excerpt(value: Any) -> str:
    shown = repr(value[:8] if isinstance(value, list | bytes | str | np.ndarray) else value)
    return "null" if value is None else " ".join(shown[:60].split())
