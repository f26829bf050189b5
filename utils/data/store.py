"""The token store: a folder with `tokens.bin`, `offsets.bin` and `store.json`, and with loss masks `ignored.bin`.

docs/formats.md gives the format.
"""

import hashlib
import json
import mmap
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError

MANIFEST = "store.json"
FILES = ("tokens.bin", "offsets.bin", "ignored.bin", MANIFEST)
FORMAT = "longzoo-tokens"
_VERSIONS = (1, 2, 3)  # 2 adds loss masks, and 3 the tokenizer's splitting. A store gets the lowest that holds it
_DTYPES = {"uint8": "<u1", "uint16": "<u2", "uint32": "<u4"}


class Block(NamedTuple):
    """The next part of a token stream. A document may span blocks."""

    ids: NDArray[Any]
    ends: NDArray[np.int64]  # positions in `ids` at which a document ends
    is_text: bool
    origin: str
    notes: tuple[str, ...] = ()  # what a user should know about how it was read
    ignored: NDArray[np.bool_] | None = None  # true for the ids that no loss counts
    is_chat: bool = False  # made by the tokenizer, but complete as ids are: it gets no end token
    source_starts: tuple[int, ...] = ()  # sources begin so many documents after those that came before this block

    @property
    def content(self) -> str:
        return "text" if self.is_text else "conversations" if self.is_chat else "token ids"


@dataclass(frozen=True)
class Store:
    folder: Path
    tokens: NDArray[Any]
    offsets: NDArray[np.int64]  # (documents + 1,)
    is_text: bool  # its documents get an end token as they are read
    max_id: int
    tokenizer: dict[str, str] | None  # its `identity`, if it made the ids
    fingerprint: str
    notes: dict[str, str]  # each with the first file that it is true of
    ignored: NDArray[np.int64]  # where each run of ignored tokens starts and stops, in turns
    source_starts: tuple[int, ...] = (0,)  # the first document of each file or dataset that it was made from

    def ignored_at(self, positions: NDArray[np.int64]) -> NDArray[np.bool_]:
        return np.searchsorted(self.ignored, positions, "right") % 2 == 1  # type: ignore[no-any-return]

    @property
    def name(self) -> str:
        return str(self.folder)

    @property
    def identity(self) -> str:
        return self.fingerprint


def is_store(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and (folder / "tokens.bin").is_file()


def open_store(folder: Path) -> Store:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] != FORMAT:
            raise ValueError(f"its format is {manifest['format']!r}")
        if manifest["version"] in _VERSIONS:
            tokens = _map(folder / "tokens.bin", _DTYPES[manifest["dtype"]], manifest["tokens"])
            offsets = _map(folder / "offsets.bin", "<i8", manifest["documents"] + 1)
            if offsets[0] != 0 or offsets[-1] != len(tokens):
                raise ValueError("offsets.bin does not match tokens.bin")
            is_text, tokenizer = manifest["content"] == "text", manifest["tokenizer"]
            max_id, fingerprint, notes = manifest["max_id"], manifest["fingerprint"], dict(manifest.get("notes", {}))
            edges = 2 * manifest.get("ignored_runs", 0)
            ignored = _map(folder / "ignored.bin", "<i8", edges) if edges else np.empty(0, np.int64)
            starts = tuple(map(operator.index, manifest.get("source_starts", [0])))
            if min(starts) != 0 or max(starts) >= len(offsets):
                raise ValueError("its source_starts do not match its documents")
            return Store(folder, tokens, offsets, is_text, max_id, tokenizer, fingerprint, notes, ignored, starts)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"the token store {folder} is damaged ({error}); prepare it again") from error
    raise UserError(f"the token store {folder} has format version {manifest['version']}; upgrade longzoo to read it")


def check_fingerprint(store: Store) -> None:
    with (store.folder / "tokens.bin").open("rb") as tokens, (store.folder / "offsets.bin").open("rb") as offsets:
        offsets.seek(8)
        hashes = [hashlib.file_digest(file, "sha256").digest() for file in (tokens, offsets)]
    hashes += [hashlib.sha256(store.ignored.data).digest()] if len(store.ignored) else []
    if _fingerprint(store.tokens.dtype.name, *hashes) != store.fingerprint:
        raise UserError(f"the token store {store.folder} no longer matches its fingerprint; copy or prepare it again")


def _fingerprint(dtype: str, *hashes: bytes) -> str:
    return hashlib.sha256(dtype.encode() + b"".join(hashes)).hexdigest()[:32]


def _map(path: Path, dtype: str, count: int) -> NDArray[Any]:
    size, expected = path.stat().st_size, count * np.dtype(dtype).itemsize
    if size != expected:
        raise ValueError(f"{path.name} has {size} bytes, not {expected}")
    with path.open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype=dtype)


def write_blocks(folder: Path, blocks: Iterable[Block], tokenizer: dict[str, str] | None, label: str) -> None:
    """Write a store into the empty `folder`. Empty documents are dropped."""
    first: Block | None = None
    notes: dict[str, str] = {}
    source_starts: list[int] = []
    count = documents = last_end = max_id = 0
    token_hash, offset_hash, runs = hashlib.sha256(), hashlib.sha256(), 0
    with (folder / "tokens.bin").open("wb") as tokens, (folder / "offsets.bin").open("wb") as offsets:
        offsets.write(bytes(8))
        for block in blocks:
            source_starts += [documents + start for start in block.source_starts]
            for note in block.notes:
                notes.setdefault(note, Path(block.origin).name)
            if len(block.ids):
                first = first or block
                if block.content != first.content:
                    one, other = sorted((first, block), key=lambda own: own.content)
                    raise UserError(
                        f"{one.origin} holds {one.content} but {other.origin} holds {other.content}; "
                        "name only one kind in --data or, to mix them, list a store of each from `longzoo prepare-data`"
                    )
                tokens.write(block.ids.data)
                token_hash.update(block.ids.data)
                max_id = max(max_id, int(block.ids.max()))
            if block.ignored is not None and block.ignored.any():
                edges = count + np.flatnonzero(np.diff(block.ignored, prepend=False, append=False))
                with (folder / "ignored.bin").open("ab") as ignored:
                    ignored.write(edges.astype("<i8").data)
                runs += len(edges) // 2
            ends = count + block.ends
            ends = ends[np.diff(ends, prepend=last_end) > 0].astype("<i8")
            if len(ends):
                offsets.write(ends.data)
                offset_hash.update(ends.data)
                documents, last_end = documents + len(ends), int(ends[-1])
            count += len(block.ids)
    if first is None:
        raise UserError(f"the corpus is empty: there are no tokens in {label}")
    dtype, hashes = first.ids.dtype.name, [token_hash.digest(), offset_hash.digest()]
    if runs:
        with (folder / "ignored.bin").open("rb") as masks:
            hashes.append(hashlib.file_digest(masks, "sha256").digest())
    tokenizer = tokenizer if first.is_text or first.is_chat else None
    manifest = {
        "format": FORMAT,
        "version": 3 if "splitting" in (tokenizer or ()) else 2 if runs else 1,
        "content": "text" if first.is_text else "ids",
        "dtype": dtype,
        "tokens": count,
        "documents": documents,
        "max_id": max_id,
        "tokenizer": tokenizer,
        "fingerprint": _fingerprint(dtype, *hashes),
        "notes": notes,
        **({"ignored_runs": runs} if runs else {}),
        **({"source_starts": source_starts} if len(source_starts) > 1 else {}),
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
