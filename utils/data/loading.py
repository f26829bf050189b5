"""From settings to corpora, through a cache of token stores."""

import contextlib
import hashlib
import itertools
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm import tqdm

from ...files import publishing
from ..errors import UserError
from ..text import printable
from ..tokenizer import Tokenizer
from .corpus import Corpus
from .readers import Job, read_source, size_of
from .records import Encoder
from .settings import DataSettings
from .sources import BUILT_IN, File, Finder, Source, Split, cache_root
from .store import MANIFEST, VERSION, Block, Store, is_store, open_store, write_blocks
from .text import Progress
from .workers import run_in_order

_LAUNCHED = time.time()
_CLOCK_TICK = 0.02  # file times are this coarse


def load_corpus(settings: DataSettings, tokenizer: Tokenizer | None, *, vocab_size: int | None = None) -> Corpus:
    """All of `--data`. Ids are checked against `vocab_size`, by default the tokenizer's; ids need no tokenizer."""
    sources = Finder(settings).sources(settings.data)
    return corpus_of(sources, name_of(settings.data), settings, make_encoder(settings, tokenizer, vocab_size))


def load_corpora(
    settings: DataSettings, tokenizer: Tokenizer | None, *, vocab_size: int | None = None
) -> tuple[Corpus, Corpus]:
    """The training and validation corpora. Every rank may call this: one converts, and the others wait on a file."""
    if not 0 <= settings.holdout < 1:
        raise UserError(f"--holdout is a share from 0 to below 1, not {settings.holdout}")
    if settings.holdout_max_tokens < 0:
        raise UserError(f"--holdout-max-tokens must not be negative, not {settings.holdout_max_tokens}")
    finder, encoder = Finder(settings), make_encoder(settings, tokenizer, vocab_size)
    sources = finder.sources(settings.data)
    valid_names = settings.valid_data or (settings.data if finder.has_validation(settings.data) else ())
    valid_sources = finder.sources(valid_names, validation=True) if valid_names else []
    corpus = corpus_of(sources, name_of(settings.data), settings, encoder)
    if not valid_sources:
        return hold_out(corpus, settings)
    valid_name = name_of([s.name for s in valid_sources if isinstance(s, Split)] or valid_names)
    return corpus, corpus_of(valid_sources, valid_name, settings, encoder)


def write_store(
    settings: DataSettings, tokenizer: Tokenizer | None, folder: Path, *, vocab_size: int | None = None
) -> Corpus:
    """Convert all of `--data` into one store that is itself a source. It replaces a store, and nothing else."""
    encoder, name = make_encoder(settings, tokenizer, vocab_size), name_of(settings.data)
    folder = folder.expanduser().resolve()
    # An earlier result inside the source folder is not a source.
    sources = [s for s in Finder(settings).sources(settings.data) if not (isinstance(s, Store) and _is_at(s, folder))]
    for source in sources:
        if isinstance(source, Store):
            _check_store(source, encoder)
    with locked(folder):
        ours = {MANIFEST, "tokens.bin", "offsets.bin"} if is_store(folder) else set()
        if folder.exists() and (not folder.is_dir() or {path.name for path in folder.iterdir()} - ours):
            raise UserError(f"{folder} exists and holds more than a token store; choose another --output-dir")
        with publishing(folder, folder=True) as partial:
            _convert(sources, partial, name, settings, encoder)
    return Corpus([open_store(folder)], tokenizer.eos_id if tokenizer else None, str(folder))


def hold_out(corpus: Corpus, settings: DataSettings) -> tuple[Corpus, Corpus]:
    """Cut off the end: whole documents if they make at least half the size asked for, else part of a long one."""
    size = min(max(2, round(len(corpus) * settings.holdout)), settings.holdout_max_tokens) if settings.holdout else 0
    if len(corpus) - size < 2:
        raise UserError(f"{corpus.description} is too little to train on and hold out a part; give more --data")
    cut = len(corpus) - size
    if size:
        start, stop = corpus.document_span(corpus.document_at(cut))
        if start < cut and len(corpus) - stop >= max(2, size / 2):
            cut = stop
    return corpus.part(0, cut), corpus.part(cut, len(corpus), f"held out from {corpus.name}")


def make_encoder(
    settings: DataSettings, tokenizer: Tokenizer | None, vocab_size: int | None, row_length: int | None = None
) -> Encoder:
    if settings.num_proc is not None and settings.num_proc < 1:
        raise UserError(f"--num-proc must be at least 1, not {settings.num_proc}")
    size = tokenizer.vocab_size if vocab_size is None and tokenizer else vocab_size
    if size is None or not 0 < size <= 1 << 32:
        raise UserError(f"reading data needs a tokenizer or a vocabulary size from 1 to 2^32, not {size}")
    return Encoder(tokenizer, size, settings.text_field, row_length)


def name_of(names: Sequence[str]) -> str:
    shown = ", ".join(map(os.fspath, names[:3])) or BUILT_IN
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"


def corpus_of(sources: Sequence[Source], name: str, settings: DataSettings, encoder: Encoder) -> Corpus:
    stores: list[Store] = []
    for is_prepared, group in itertools.groupby(sources, key=lambda source: isinstance(source, Store)):
        run: list[Any] = list(group)
        stores += run if is_prepared else [_cached(run, name, settings, encoder)]
    if not stores:
        raise UserError(f"the corpus is empty: there are no files in {name}")
    for store in stores:
        _check_store(store, encoder)
    return Corpus(stores, encoder.tokenizer.eos_id if encoder.tokenizer else None, name)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only process that writes `folder`. The lock dies with its holder."""
    lock = FileLock(folder.with_name(f".{folder.name}.lock"))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=30)
        except Timeout:
            print(printable(f"Waiting for another process to prepare {folder}"), file=sys.stderr)
            lock.acquire(poll_interval=0.5)
    except OSError as error:
        raise UserError(f"cannot write in {folder.parent}: {error.strerror}; choose another folder") from error
    try:
        yield
    finally:
        lock.release()


def progress_bar(name: str, total: int, unit: str = "B") -> "tqdm[Any]":
    interval = 0.1 if sys.stderr.isatty() else 30  # a log file needs few lines
    return tqdm(desc=printable(name), total=total, unit=unit, unit_scale=True, delay=2, mininterval=interval)


def _is_at(store: Store, folder: Path) -> bool:
    return store.folder.resolve() == folder


def _check_store(store: Store, encoder: Encoder) -> None:
    if store.tokenizer and encoder.for_text(str(store.folder)).fingerprint != store.tokenizer["fingerprint"]:
        raise UserError(
            f"{store.folder} was prepared with another tokenizer, {store.tokenizer['name']}; "
            "name that one with --tokenizer, or prepare the store again"
        )
    if store.max_id >= encoder.vocab_size:
        raise UserError(f"{store.folder} holds token id {store.max_id}, outside the vocabulary of {encoder.vocab_size}")


def slot_of(sources: Sequence[File | Split], settings: DataSettings, encoder: Encoder) -> Path:
    """Each request has one slot, with a store for the files' present state, so that edits don't pile up copies."""
    tokenizer = encoder.tokenizer.fingerprint if encoder.tokenizer else None
    kinds = [[s.format if isinstance(s, File) else s.name, *map(os.path.realpath, s.paths)] for s in sources]
    request = [VERSION, kinds, tokenizer, encoder.dtype(is_text=False).name, encoder.field, encoder.row_length]
    return cache_root(settings) / digest(request)


def _cached(sources: Sequence[File | Split], name: str, settings: DataSettings, encoder: Encoder) -> Store:
    slot = slot_of(sources, settings, encoder)
    stamps = stamps_of(sources)
    folder = slot / digest(stamps)
    # With several ranks, what one of them has converted since the launch is fresh enough for the others.
    is_launched = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS") or 1) > 1
    oldest = (_LAUNCHED if is_launched else float("inf")) if settings.overwrite_cache else 0

    def usable() -> Store | None:
        try:
            store, is_fresh = open_store(folder), (folder / MANIFEST).stat().st_mtime >= oldest
        except (OSError, UserError):
            return None
        # Converting again finds the line of an id that this vocabulary lacks.
        return store if is_fresh and (store.is_text or store.max_id < encoder.vocab_size) else None

    if store := usable():
        return store
    with locked(slot):
        if store := usable():
            return store
        newest = max((stamp[-1] for stamp in stamps), default=0) / 1e9
        time.sleep(min(_CLOCK_TICK, max(0, newest + _CLOCK_TICK - time.time())))  # so that any later edit shows
        shutil.rmtree(slot, ignore_errors=True)
        with publishing(folder, folder=True) as partial:
            _convert(sources, partial, name, settings, encoder)
            if stamps_of(sources) != stamps:
                raise UserError(f"{name} changed while it was being read; run again once it is written")
        return open_store(folder)


def stamps_of(sources: Sequence[File | Split]) -> list[tuple[int, int, int]]:
    """The change time catches an edit that keeps the size and restores the modification time."""
    try:
        return [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for source in sources for s in map(os.stat, source.paths)]
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from error


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def _convert(sources: Sequence[Source], folder: Path, name: str, settings: DataSettings, encoder: Encoder) -> None:
    def items(progress: Progress) -> Iterator[Block | Job]:
        for source in sources:
            yield from read_source(source, encoder, progress)

    tokenizer = encoder.tokenizer
    identity = {"name": tokenizer.name, "fingerprint": tokenizer.fingerprint} if tokenizer else None
    with progress_bar(f"Preparing {name}", sum(map(size_of, sources))) as bar:
        blocks: Any = run_in_order(items(bar.update), encoder, settings.num_proc)
        with contextlib.closing(blocks):
            write_blocks(folder, blocks, identity, name)
