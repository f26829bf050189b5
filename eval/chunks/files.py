"""Chunks on disk, `train_{c}.jsonl`: finding them, counting their rows, and converting one ahead of training."""

import atexit
import contextlib
import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...files import write_json
from ...utils.data.cache import cache_root, digest, locked, stamps_of
from ...utils.data.corpus import Corpus
from ...utils.data.folders import File, expand
from ...utils.data.loading import corpus_of, progress_bar, slot_of
from ...utils.data.records import Encoder, RecordError, numbered_lines, parse_line
from ...utils.data.settings import DataSettings
from ...utils.data.text import Progress, read_lines
from ...utils.data.workers import leave_with_parent
from ...utils.errors import UserError
from ...utils.text import printable

MANIFEST = "chunks.json"
_VERSIONS = (1, 2)  # 2 adds the tokenizer's splitting
_NAME = re.compile(r"train_([0-9]+)\.jsonl(\.(gz|zstd?|bz2|xz))?", re.IGNORECASE)
_WORTH_A_PROCESS = 1 << 22  # bytes


class Census(NamedTuple):
    rows: int
    digest: str


def find_chunk_files(settings: DataSettings) -> list[Path]:
    """The chunks that `--data` names, or that its one folder or that folder's `train` holds. Empty for other data."""
    paths = [path for name in settings.data for path in expand(name)]
    if len(paths) == 1 and paths[0].is_dir():
        inside = [sorted(filter(_is_chunk, folder.glob("*"))) for folder in (paths[0], paths[0] / "train")]
        paths = inside[0] or inside[1]
    if not paths or not all(map(_is_chunk, paths)) or _holds_text(paths[0], settings.text_field):
        return []
    paths.sort(key=_number)
    for expected, path in enumerate(paths):
        if _number(path) < expected:
            raise UserError(f"{paths[expected - 1]} and {path} are both chunk {_number(path)}; keep one")
        if _number(path) > expected:
            raise UserError(f"{path.with_name(f'train_{expected}.jsonl')} is missing; number the chunks from 0 up")
    return paths


def chunks_home(files: Sequence[Path]) -> Path:
    """The folder that holds `valid`, and the manifest if `longzoo prepare-data` made the chunks."""
    folder = files[0].parent
    return folder.absolute().parent if folder.absolute().name == "train" and not (folder / "valid").is_dir() else folder


def read_manifest(home: Path) -> dict[str, Any]:
    """Empty for chunks that another program made."""
    try:
        manifest = json.loads((home / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return {}
    if not isinstance(manifest, dict) or manifest.get("format") != "longzoo-chunks":
        return {}
    if manifest["version"] not in _VERSIONS:
        raise UserError(f"{home / MANIFEST} has format version {manifest['version']}; upgrade longzoo to read it")
    return manifest


def take_census(files: Sequence[Path], settings: DataSettings) -> list[Census]:
    """Each file's rows and a digest of them. It is read once, without parsing; the result is cached."""
    folder = cache_root(settings) / "census"
    notes = [folder / digest([os.path.realpath(file), stamps_of([file])]) for file in files]

    def recall(note: Path) -> Census | None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return Census(*json.loads(note.read_bytes()))
        return None

    known = [recall(note) for note in notes]
    if all(known):
        return [census for census in known if census]
    found = []
    with locked(folder), progress_bar("Counting rows", sum(file.stat().st_size for file in files)) as bar:
        for file, note in zip(files, notes, strict=True):
            if not (census := recall(note)):
                census = _count(file, bar.update)
                write_json(note, census)
            found.append(census)
    return found


class Converter:
    """Turns chunk files into token stores, checking each row's length and ids."""

    def __init__(self, settings: DataSettings, vocab_size: int, row_length: int) -> None:
        self._settings = settings
        self._encoder = Encoder(None, vocab_size, settings.text_field, row_length)
        self._helper: subprocess.Popen[bytes] | None = None

    def open(self, file: Path) -> Corpus:
        return corpus_of([File(file, "jsonl")], str(file), self._settings, self._encoder)

    def cached_at(self, file: Path) -> Path:
        return slot_of([File(file, "jsonl")], self._settings, self._encoder)

    def start(self, file: Path) -> None:
        """Convert `file` for a later `open`. A fault is only warned of, so that it can be mended in time."""
        self.stop()
        s, encoder = self._settings, self._encoder
        if file.stat().st_size < _WORTH_A_PROCESS:
            self.try_converting(file)
            return
        # A fresh interpreter, since a thread would hold up training for the GIL.
        job = [str(file), str(cache_root(s).parent), s.text_field, s.num_proc, encoder.vocab_size, encoder.row_length]
        code = f"import json, sys; from {__name__} import _convert_ahead; _convert_ahead(*json.loads(sys.argv[1]))"
        command = [sys.executable, "-P", "-c", code, json.dumps([os.getpid(), *job])]
        self._helper = subprocess.Popen(command, env=os.environ | {"TQDM_DISABLE": "1"}, start_new_session=True)
        atexit.register(self.stop)

    def try_converting(self, file: Path) -> None:
        try:
            self.open(file)
        except UserError as error:
            print(printable(f"warning: training will stop at the next chunk: {error}"), file=sys.stderr)

    def stop(self) -> None:
        if self._helper:
            self._helper.kill()
            self._helper.wait()
            self._helper = None
            atexit.unregister(self.stop)


def _convert_ahead(
    parent: int, file: str, cache: str, field: str | None, num_proc: int | None, vocab_size: int, row_length: int
) -> None:
    leave_with_parent(parent)
    settings = DataSettings(cache_dir=Path(cache), text_field=field, num_proc=num_proc)
    Converter(settings, vocab_size, row_length).try_converting(Path(file))


def _count(file: Path, progress: Progress) -> Census:
    rows, content = 0, hashlib.sha256()
    for first, text in read_lines(file, progress):
        for _, line in numbered_lines(first, text):
            content.update(line.encode())
            rows += 1
    return Census(rows, content.hexdigest()[:32])


def _is_chunk(path: Path) -> bool:
    return bool(_NAME.fullmatch(path.name)) and not path.is_dir()


def _number(path: Path) -> int:
    return int(path.name.partition("_")[2].partition(".")[0])


def _holds_text(file: Path, field: str | None) -> bool:
    """Shards of an ordinary corpus may have the same names as chunks."""
    lines = (line for first, text in read_lines(file) for _, line in numbered_lines(first, text))
    try:
        return isinstance(Encoder(None, 1, field).pick(parse_line(next(lines, ""))), str)
    except RecordError:
        return False
