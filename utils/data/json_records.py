"""JSON files: a record or a list of messages to a line, an array of records, or an object that holds such an array."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import UserError
from . import text
from .conversation import is_conversation
from .fields import CHATS, known_fields, named
from .folders import File
from .records import Encoder, Job, convert_lines
from .tables import Record, in_jobs


def read_json(file: File, encoder: Encoder, progress: text.Progress) -> Iterator[Job]:
    start = next((part.lstrip() for part in text.read_text(file.path) if part.strip()), "")
    is_spread = bool(re.match(r"\[|\{\s*\n", start))
    if start.startswith("[") and _Stream(file.path).holds_messages(encoder.field):
        return in_jobs(file.name, _Stream(file.path, progress).records(None, encoder.fields[-1], splits=False))
    may_wrap = start.startswith("{") and (is_spread or text.suffix_of(file.path) == ".json")
    key = _Stream(file.path).find_records(encoder.field) if may_wrap else None
    if is_spread or key is not None:
        return in_jobs(file.name, _Stream(file.path, progress).records(key, encoder.fields[-1]))
    return (partial(convert_lines, file.name, *lines) for lines in text.read_lines(file.path, progress))


class _Stream:
    """One pass through a file. The parser is given a line at a time, so that a record's line can be named."""

    def __init__(self, path: Path, progress: text.Progress | None = None) -> None:
        self._path, self._progress = path, progress
        self._line, self._held = 1, 0  # characters read since the last record
        self._failure: UserError | None = None

    def records(self, key: str | None, field: str, splits: bool = True) -> Iterator[Record]:
        """The items of the array, which may be under `key`, or else the file's objects.

        An item that is no object stands for the `field` of one, and so does a whole array without `splits`.
        """
        with self._parsing() as values:
            for count, value in enumerate(values):
                value = value if key is None else value[key]
                is_split = splits and _is_array(value)
                if count and is_split:
                    raise ValueError("expected one array of records, or one object to a line")
                for item in value if is_split else [value]:
                    line, record = self._line, _whole(item)
                    size, self._held = self._held, 0
                    yield line, size, record if isinstance(record, dict) else {field: record}

    def holds_messages(self, chosen: str | None) -> bool:
        """Whether the array that the file starts with is one conversation, and not a list of records."""
        with self._parsing() as values:
            item = _whole(next(iter(next(values)), None))
        is_message = isinstance(item, dict) and is_conversation(item) and named(["content", "value"], item)
        return bool(is_message) and not known_fields(item, chosen)

    def find_records(self, chosen: str | None) -> str | None:
        """The key of the array of records, if the file is one object that is not itself a record."""
        firsts: dict[str, Any] = {}  # each array's first item
        with self._parsing() as values:
            keys = []
            for key, value in next(values).items():
                for item in value if _is_array(value) else ():
                    if key not in firsts:
                        firsts[key] = _whole(item)
                    self._held = 0
                # An export may call its records "conversations", each of which has its own messages.
                if not (named(CHATS, [key]) and _is_record(firsts.get(key), chosen)):
                    keys.append(key)
                if known_fields(keys, chosen):
                    return None
            if next(values, None) is not None:
                return None
        found = [key for key, item in firsts.items() if _is_record(item, chosen)]
        found = found or [key for key, item in firsts.items() if isinstance(item, dict) or keys == [key]]
        if len(found) > 1:
            choices = ", ".join(repr(key[:40]) for key in found[:12])
            raise UserError(
                f"{self._path} has records under each of {choices}; save those to be read in a file of their own"
            )
        return found[0] if found else None

    @contextlib.contextmanager
    def _parsing(self) -> Iterator[Iterator[Any]]:
        import json_stream

        try:
            yield json_stream.load_many(self._lines(), tokenizer=_tokens)
        except (ValueError, RecursionError) as error:
            if isinstance(error, UserError):
                raise
            reason = re.sub(r" at index \d+", "", str(error))[:80]
            raise self._failure or UserError(
                f"{self._path}, line {self._line}: broken JSON ({reason}); mend it"
            ) from None
        if self._failure:
            raise self._failure

    def _lines(self) -> Iterator[str]:
        """An error would not pass through the parser as it is, so it ends the text and is raised afterwards."""
        try:
            for part in text.read_text(self._path, self._progress):
                for piece in re.finditer(r".+\n?|\n", part):
                    self._held += len(piece[0])
                    yield piece[0]
                    if self._held > text.RECORD_LIMIT:
                        raise text.too_long(f"{self._path}, line {self._line}")
                    self._line += piece[0].endswith("\n")
        except UserError as error:
            self._failure = error


def _tokens(file: Any) -> Iterator[tuple[int, Any]]:
    """json_stream's tokens. It would itself accept two values with no comma between them."""
    from json_stream.select_tokenizer import default_tokenizer
    from json_stream.tokenizer import TokenType

    depth, after_value = 0, False
    for kind, token in default_tokenizer(file):
        sign = token if kind == TokenType.OPERATOR else None
        if depth and after_value and sign in (None, "{", "["):
            raise ValueError(f"unexpected {token!r}")
        depth += (sign in ("{", "[")) - (sign in ("}", "]"))
        after_value = sign in (None, "}", "]")
        yield kind, token
    if depth:
        raise ValueError("it is cut short")


def _whole(value: Any) -> Any:
    import json_stream

    return json_stream.to_standard_types(value)


def _is_array(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _is_record(item: Any, chosen: str | None) -> bool:
    """Whether an array's item is read as a document: an object with a known field, or a list of messages."""
    if isinstance(item, Mapping):
        return bool(known_fields(item, chosen)) and not is_conversation(item)
    return isinstance(item, list) and is_conversation(item)
