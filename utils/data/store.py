"""The token store: a folder with `tokens.bin`, `offsets.bin` and `store.json`. docs/data.md gives the format."""

import hashlib
import json
import mmap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError

MANIFEST = "store.json"
FILES = ("tokens.bin", "offsets.bin", MANIFEST)
FORMAT = "longzoo-tokens"
VERSION = 1
_DTYPES = {"uint8": "<u1", "uint16": "<u2", "uint32": "<u4"}


class Block(NamedTuple):
    """The next part of a token stream. A document may span blocks."""

    ids: NDArray[Any]
    ends: NDArray[np.int64]  # positions in `ids` at which a document ends
    is_text: bool
    origin: str
    notes: tuple[str, ...] = ()  # what a user should know about how it was read


@dataclass(frozen=True)
class Store:
    folder: Path
    tokens: NDArray[Any]
    offsets: NDArray[np.int64]  # (documents + 1,)
    is_text: bool  # its documents get an end token as they are read
    max_id: int
    tokenizer: dict[str, str] | None  # name and fingerprint, for text
    fingerprint: str
    notes: dict[str, str]  # each with the first file that it is true of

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
        if manifest["version"] == VERSION:
            tokens = _map(folder / "tokens.bin", _DTYPES[manifest["dtype"]], manifest["tokens"])
            offsets = _map(folder / "offsets.bin", "<i8", manifest["documents"] + 1)
            if offsets[0] != 0 or offsets[-1] != len(tokens):
                raise ValueError("offsets.bin does not match tokens.bin")
            is_text, tokenizer = manifest["content"] == "text", manifest["tokenizer"]
            max_id, fingerprint, notes = manifest["max_id"], manifest["fingerprint"], dict(manifest.get("notes", {}))
            return Store(folder, tokens, offsets, is_text, max_id, tokenizer, fingerprint, notes)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"the token store {folder} is damaged ({error}); prepare it again") from error
    raise UserError(f"the token store {folder} has format version {manifest['version']}; upgrade longzoo to read it")


def check_fingerprint(store: Store) -> None:
    with (store.folder / "tokens.bin").open("rb") as tokens, (store.folder / "offsets.bin").open("rb") as offsets:
        offsets.seek(8)
        hashes = [hashlib.file_digest(file, "sha256").digest() for file in (tokens, offsets)]
    if _fingerprint(store.tokens.dtype.name, *hashes) != store.fingerprint:
        raise UserError(f"the token store {store.folder} no longer matches its fingerprint; copy or prepare it again")


def _fingerprint(dtype: str, token_hash: bytes, offset_hash: bytes) -> str:
    return hashlib.sha256(dtype.encode() + token_hash + offset_hash).hexdigest()[:32]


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
    count = documents = last_end = max_id = 0
    token_hash, offset_hash = hashlib.sha256(), hashlib.sha256()
    with (folder / "tokens.bin").open("wb") as tokens, (folder / "offsets.bin").open("wb") as offsets:
        offsets.write(bytes(8))
        for block in blocks:
            for note in block.notes:
                notes.setdefault(note, Path(block.origin).name)
            if len(block.ids):
                first = first or block
                if block.is_text != first.is_text:
                    text, ids = (block, first) if block.is_text else (first, block)
                    raise UserError(
                        f"{text.origin} holds text but {ids.origin} holds token ids; "
                        "name only one kind in --data or, to mix them, list a store of each from `longzoo prepare-data`"
                    )
                tokens.write(block.ids.data)
                token_hash.update(block.ids.data)
                max_id = max(max_id, int(block.ids.max()))
            ends = count + block.ends
            ends = ends[np.diff(ends, prepend=last_end) > 0].astype("<i8")
            if len(ends):
                offsets.write(ends.data)
                offset_hash.update(ends.data)
                documents, last_end = documents + len(ends), int(ends[-1])
            count += len(block.ids)
    if first is None:
        raise UserError(f"the corpus is empty: there are no tokens in {label}")
    dtype = first.ids.dtype.name
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "content": "text" if first.is_text else "ids",
        "dtype": dtype,
        "tokens": count,
        "documents": documents,
        "max_id": max_id,
        "tokenizer": tokenizer if first.is_text else None,
        "fingerprint": _fingerprint(dtype, token_hash.digest(), offset_hash.digest()),
        "notes": notes,
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
