"""Checking one record and turning it into ids. This is the work that is spread over processes."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError
from ..tokenizer import Tokenizer
from .store import Block

FIELDS = ("token_ids", "input_ids", "text")  # ids first: a tokenized table often keeps its text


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

    def pick(self, record: Mapping[str, Any]) -> Any:
        names = (self.field,) if self.field else FIELDS
        for name in names:
            if record.get(name) is not None:
                return record[name]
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
            raise RecordError(f"the row has {len(value)} ids, not {self.row_length} (--seq-length plus one)")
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


def parse_line(line: str) -> dict[str, Any]:
    line = line.lstrip("\ufeff")  # joined files keep their BOMs
    if line.startswith("["):
        raise RecordError("each line must be one JSON object, not an array; `jq -c '.[]'` converts a file")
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


def convert_rows(origin: str, first: int, values: list[Any], encoder: Encoder) -> Block:
    return _convert(origin, "row", enumerate(values, first), encoder)


def convert_piece(origin: str, context: str, piece: str, encoder: Encoder) -> Block:
    ids = encoder.for_text(origin).encode_piece(context, piece)
    return Block(ids.astype(encoder.dtype(is_text=True)), np.empty(0, np.int64), True, origin)


def _convert(origin: str, unit: str, items: Iterable[tuple[int, Any]], encoder: Encoder) -> Block:
    documents: list[NDArray[Any]] = []
    is_text = False
    for number, item in items:
        where = f"{origin}, {unit} {number}"
        try:
            value = encoder.pick(parse_line(item)) if unit == "line" else item
            ids = encoder.encode(value, where) if isinstance(value, str) else encoder.check_ids(value)
            if documents and isinstance(value, str) != is_text:
                raise RecordError("text and token ids are mixed in one file; choose one with --text-field")
        except RecordError as error:
            raise UserError(f"{where}: {error}") from None
        is_text = isinstance(value, str)
        documents.append(ids)
    ends = np.cumsum([len(ids) for ids in documents], dtype=np.int64)
    return Block(np.concatenate(documents) if documents else np.empty(0, np.uint8), ends, is_text, origin)


def _excerpt(value: Any) -> str:
    shown = repr(value[:8] if isinstance(value, list | bytes | str | np.ndarray) else value)
    return "null" if value is None else " ".join(shown[:60].split())
