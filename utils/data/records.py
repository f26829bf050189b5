"""Checking one record and turning it into ids. This is the work that is spread over processes."""

import contextlib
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
from .chat import Chat, as_messages, shared_length
from .store import Block

FIELDS = ("token_ids", "input_ids", "text")  # ids first: a tokenized table often keeps its text
MASK, LABELS = "attention_mask", "labels"
TOOLS = "tools"
_CHATS, _ANSWERS = ("messages", "conversations", "conversation"), ("completion", "response")
_LABELS_IGNORED = f"its {LABELS} are not used, as they are not its ids with -100 in places: every token is scored"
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

    def dialogue_fields(self, names: Collection[str]) -> list[str]:
        """Among `names`: a conversation's field, or a prompt's and its completion's. None, if one holds text or ids."""
        if self.field:
            return named([self.field], names)[:1] if named(_CHATS, [self.field]) else []
        pair = [*named(["prompt"], names)[:1], *named(_ANSWERS, names)[:1]]
        return [] if named(FIELDS, names) else named(_CHATS, names)[:1] or pair * (len(pair) == 2)

    def read(self, record: Mapping[str, Any], where: str) -> Block:
        """A record as a document."""
        parts = [record[name] for name in self.dialogue_fields([key for key in record if record[key] is not None])]
        if len(parts) == 2 or (parts and not isinstance(parts[0], str)):
            return self._read_dialogue(parts, record.get(TOOLS), where)
        if isinstance(value := parts[0] if parts else self.pick(record), str):
            return Block(self.encode(value, where), _NO_ENDS, True, where)
        block = Block(self.check_ids(value), _NO_ENDS, False, where)
        if (labels := record.get(LABELS)) is None or not self.masks:
            return block
        with contextlib.suppress(RecordError, ValueError):
            labels = np.asarray(labels if record.get(MASK) is None else _unpadded(labels, record[MASK]))
            if labels.shape == block.ids.shape and ((labels == block.ids) | (labels == -100)).all():
                return block._replace(ignored=labels == -100)
        return block._replace(notes=(_LABELS_IGNORED,))

    def _read_dialogue(self, parts: Sequence[Any], tools: Any, where: str) -> Block:
        tokenizer, is_text = self.for_text(where), all(isinstance(part, str) for part in parts)
        if is_text:
            text, spans = "".join(parts), [(len(parts[0]), sum(map(len, parts)))]
        elif self.chat is None:
            raise RecordError(
                f"the tokenizer {tokenizer.name} has no chat template; give --chat-template chatml or a file"
            )
        else:
            try:
                *asked, rest = map(as_messages, parts)
                tools = json.loads(tools) if isinstance(tools, str) else tools
                text, spans = self.chat.read([*itertools.chain(*asked), *rest], sum(map(len, asked)), tools)
            except ValueError as error:
                raise RecordError(str(error)) from None
        ids = self.encode(text, where)

        def tokens_before(place: int) -> int:
            """A token that reaches across `place` is not among them."""
            if place == len(text) or tokenizer.is_bytes:
                return len(ids) if place == len(text) else len(text[:place].encode())
            return shared_length(ids.tolist(), self.encode(text[:place], where).tolist())

        ignored = np.full(len(ids), self.masks)
        for start, stop in spans if self.masks else ():
            ignored[tokens_before(start) : tokens_before(stop)] = False
        notes = ("it has examples with no answer, which nothing is learned from",) * bool(len(ids) and ignored.all())
        head = [tokenizer.bos_id or 0] * (is_text and tokenizer.adds_bos and not tokenizer.is_bytes)  # as for a prompt
        ids, ignored = np.insert(ids, 0, head), np.insert(ignored, 0, [self.masks] * len(head))
        return Block(ids.astype(self.dtype(is_text)), _NO_ENDS, is_text, where, notes, ignored, not is_text)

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
    for number, item in items:
        where = f"{origin}, {unit} {number}"
        try:
            documents.append(last := encoder.read(parse_line(item) if isinstance(item, str) else item, where))
            if last.content != documents[0].content:
                kinds = " and ".join(sorted((last.content, documents[0].content)))
                raise RecordError(f"{kinds} are mixed in one file; choose one with --text-field")
        except RecordError as error:
            raise UserError(f"{where}: {error}") from None
    if not documents:
        return Block(np.empty(0, np.uint8), _NO_ENDS, False, origin)
    masks = (np.zeros(len(own.ids), np.bool_) if own.ignored is None else own.ignored for own in documents)
    return last._replace(
        ids=np.concatenate([own.ids for own in documents]),
        ends=np.cumsum([len(own.ids) for own in documents], dtype=np.int64),
        origin=origin,
        notes=tuple({note: None for own in documents for note in own.notes}),
        ignored=np.concatenate(list(masks)) if any(own.ignored is not None for own in documents) else None,
    )


def _excerpt(value: Any) -> str:
    shown = repr(value[:8] if isinstance(value, list | bytes | str | np.ndarray) else value)
    return "null" if value is None else " ".join(shown[:60].split())
