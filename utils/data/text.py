"""Files as people save them: compressed or not, in any Unicode encoding that has a BOM, with any line ends."""

import bz2
import codecs
import gzip
import io
import itertools
import json
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ..errors import UserError

BLOCK = 1 << 20  # bytes read at once
RECORD_LIMIT = 1 << 28  # characters of one record, which is held in memory whole
COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz")
_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_ARCHIVE = re.compile(rb"(?s)PK\x03\x04|PK\x05\x06|7z\xbc\xaf|Rar!\x1a|.{257}ustar *\0")  # zip, 7z, rar and tar
_ARCHIVE_SUFFIXES = (".tar", ".tgz", ".tbz2", ".txz", ".cpio")
# gzip, bzip2, xz, zstd and lz4
_PACKED = re.compile(rb"\x1f\x8b|BZh\d1AY&SY|\xfd7zXZ|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18")
_REMEDY = "save it as UTF-8, or take its bytes with --data-format raw"

Progress = Callable[[int], object]  # told how many more bytes of the file on disk have been read


def read_bytes(path: Path, progress: Progress | None = None, *, decompress: bool = True) -> Iterator[bytes]:
    suffix = path.suffix.lower() if decompress else ""
    try:
        with path.open("rb") as file:
            reported = 0
            for block in _zstd_blocks(file) if suffix in (".zst", ".zstd") else _blocks(file, suffix):
                if progress and file.seekable():
                    progress(file.tell() - reported)
                    reported = file.tell()
                yield block
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _blocks(file: BinaryIO, suffix: str) -> Iterator[bytes]:
    openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
    stream = openers[suffix](file) if suffix in openers else file
    while block := stream.read(BLOCK):
        yield block


def _zstd_blocks(file: BinaryIO) -> Iterator[bytes]:
    """Frame by frame, because the library's stream reader takes a truncated file for a whole one."""
    import zstandard

    decompressor, frame, output = zstandard.ZstdDecompressor(max_window_size=1 << 31), None, bytearray()
    try:
        while data := file.read(4096):  # little at a time: it can expand 30,000-fold
            while data:
                frame = frame or decompressor.decompressobj()
                output += frame.decompress(data)
                data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
            while len(output) >= BLOCK:
                yield bytes(output[:BLOCK])
                del output[:BLOCK]
    except zstandard.ZstdError as error:
        raise OSError(str(error)) from error
    if frame:
        raise EOFError("the compressed file is cut short")
    if output:
        yield bytes(output)


def suffix_of(path: Path) -> str:
    """`.jsonl` for `a.JSONL.gz`."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def looks_like_text(path: Path) -> bool:
    """In any encoding: token ids are all but sure to hold a byte below the tab, and text is not."""
    head = next(read_bytes(path), b"")[:4096]
    return head.startswith(_BOMS) or min(head, default=9) >= 9


def read_text(path: str | os.PathLike[str], progress: Progress | None = None) -> Iterator[str]:
    """A file's text in parts of about a megabyte, without its BOM and with every line end as LF."""
    blocks = read_bytes(Path(path), progress)
    head, line = next(blocks, b""), 1
    if suffix_of(Path(path)) in _ARCHIVE_SUFFIXES or _ARCHIVE.match(head):
        raise UserError(f"{path} is an archive of other files; unpack it, or export its content, and name the result")
    if _PACKED.match(head):
        raise UserError(f"{path} is a compressed archive; unpack it, or end its name in one of {', '.join(COMPRESSED)}")
    encoding = json.detect_encoding(head) if head.startswith(_BOMS) else "utf-8"
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    for block in itertools.chain([head], blocks, [b""]):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += len(re.findall(r"\r\n?|\n", error.object[: error.start].decode(error.encoding)))
            problem = f"byte 0x{error.object[error.start]:02X} is not {error.encoding.upper()}"
            raise UserError(f"{path}, line {line}: {problem}; {_REMEDY}") from None
        if (at := text.find("\0")) >= 0:
            line += text.count("\n", 0, at)
            raise UserError(f"{path}, line {line}: a NUL byte, so this is binary or UTF-16 without a BOM; {_REMEDY}")
        line += text.count("\n")
        if text:
            yield text


def as_document(parts: Iterable[str]) -> Iterator[str]:
    """The text without empty lines at either end and with a last newline, which editors add or drop unasked."""
    started, newlines = False, 0
    for part in parts:
        part = part if started else part.lstrip("\n")
        if body := part.rstrip("\n"):
            yield from ("\n" * min(BLOCK, newlines - done) for done in range(0, newlines, BLOCK))
            yield body
            started, newlines = True, 0
        newlines += len(part) - len(body)
    if started:
        yield "\n"


def read_lines(path: Path, progress: Progress | None = None) -> Iterator[tuple[int, str]]:
    """A file's text in runs of whole lines, each with the number of its first."""
    line = 1
    held: list[str] = []
    for part in read_text(path, progress):
        if sum(map(len, held)) + len(part.partition("\n")[0]) > RECORD_LIMIT:
            raise too_long(f"{path}, line {line}")
        body, newline, rest = part.rpartition("\n")
        if newline:
            yield line, "".join([*held, body])
            line, held = line + part.count("\n"), []
        held.append(rest)
    if last := "".join(held):
        yield line, last


def too_long(where: str) -> UserError:
    return UserError(
        f"{where}: the record is over the limit of {RECORD_LIMIT:,} characters; "
        "split it, or keep it in a text or token file, which may have any size"
    )
