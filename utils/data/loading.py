"""From settings to corpora, through a cache of token stores."""

import contextlib
import dataclasses
import itertools
import os
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ...files import publishing
from ..errors import UserError
from ..text import printable
from ..tokenizer import Tokenizer
from . import old_splits
from .cache import cache_root, digest, filling_slot, locked, stamps_of, tell, verify, vouch_for
from .chat import Chat, choose_templates
from .copies import NOTHING, without_copies
from .corpus import Corpus
from .folders import File, some
from .holdout import held_out_size, select_end, select_from_each, too_little
from .hub import Split, parse_request
from .mixture import Mixture
from .readers import read_source, size_of
from .records import Encoder
from .settings import DataSettings
from .sources import BUILT_IN, Finder, Source, apart_from, once_each, repeats, short_names
from .store import FILES, MANIFEST, Block, Store, is_store, open_store, write_blocks
from .streams import Selection
from .text import Progress
from .workers import run_in_order

_READERS = 4  # raised whenever the same files come to give other tokens, so that cached stores are made again
_LAUNCHED = time.time()
_CLOCK_TICK = 0.02  # file times are this coarse


def load_corpus(
    settings: DataSettings, tokenizer: Tokenizer | None, *, vocab_size: int | None = None, evaluation: bool = False
) -> Corpus:
    """All of `--data` that is not in `--valid-data`.

    Ids are checked against `vocab_size`, by default the tokenizer's; ids need no tokenizer.
    For `evaluation`, a dataset gives its test split, else its validation split. The corpus's name says which.
    """
    finder, encoder = Finder(settings), make_encoder(settings, tokenizer, vocab_size)
    sources = finder.sources(settings.data, evaluation=evaluation)
    read = partial(corpus_of, name=name_of(settings.data, sources), settings=settings, encoder=encoder)
    if evaluation or not settings.valid_data:
        return read(sources)
    words = finder.by_word(settings.valid_data, validation=True)
    corpus = read(_training_sources(sources, list(itertools.chain(*words)), settings))
    if settings.split_rule != "each-source":
        return corpus
    # Each word is read alone, since one store cannot hold both text and ids.
    valid = [corpus_of(own, own[0].name, settings, encoder) for own in words]
    return without_copies([(corpus, NOTHING)], valid, settings)[0]


def load_corpora(
    settings: DataSettings, tokenizer: Tokenizer | None, *, vocab_size: int | None = None
) -> tuple[Corpus, Corpus]:
    """The training and validation corpora. Every rank may call this: one converts, and the others wait on a file."""
    corpus, held, valid = _divide(settings, make_encoder(settings, tokenizer, vocab_size))
    if settings.split_rule != "each-source":
        return corpus, valid
    return without_copies([(corpus, held)], [] if len(held.documents) else [valid], settings)[0], valid


def load_mixture(
    settings: DataSettings, weights: Sequence[float], tokenizer: Tokenizer | None, *, vocab_size: int | None = None
) -> tuple[Mixture, Mixture]:
    """`load_corpora` with each word of `--data` as a source, which has its weight and its own held-out part."""
    finder, encoder = Finder(settings), make_encoder(settings, tokenizer, vocab_size)
    plain = dataclasses.replace(settings, data_config=None, data_split=None, valid_split=None)
    is_dataset = [parse_request(os.fspath(name), settings.data_config) is not None for name in settings.data]
    # The flags about datasets are not for the files beside them.
    options = [
        dataclasses.replace(settings if dataset or not any(is_dataset) else plain, data=(name,))
        for name, dataset in zip(settings.data, is_dataset, strict=True)
    ]
    found = [Finder(own).sources(own.data) for own in options]
    if shared := repeats([source for own in found for source in once_each(own)]):
        raise UserError(f"{shared[0].name} is in two sources of --data; list it once, and raise its --data-weights")
    corpora, held, valid = zip(*(_divide(own, encoder) for own in options), strict=True)
    valid_names = settings.valid_data or settings.data
    if settings.valid_data:
        valid = tuple(corpus_of(finder.sources([n], validation=True), n, settings, encoder) for n in valid_names)
    train: Sequence[Corpus] = corpora
    if settings.split_rule == "each-source":
        others = valid if settings.valid_data else [v for v, h in zip(valid, held, strict=True) if not len(h.documents)]
        train = without_copies(list(zip(corpora, held, strict=True)), others, settings, weights)
    sources, shares = {}, []
    for label, corpus, weight in zip(short_names(settings.data), train, weights, strict=True):
        if len(corpus):
            sources[label] = corpus
            shares.append(weight)
        elif weight:
            tell(f"warning: {corpus.name} only repeats what is held out, so the other sources take its weight")
    held_out = {name: corpus for name, corpus in zip(short_names(valid_names), valid, strict=True) if len(corpus) > 1}
    name = some(list(settings.data), 3)
    return Mixture(sources, name, shares), Mixture(held_out, name)


def _divide(settings: DataSettings, encoder: Encoder) -> tuple[Corpus, Selection, Corpus]:
    """A corpus, what of it is held out, and the validation corpus. Under an old rule the first is ready to train on."""
    if not 0 <= settings.holdout < 1:
        raise UserError(f"--holdout is a share from 0 to below 1, not {settings.holdout}")
    if settings.holdout_max_tokens < 0:
        raise UserError(f"--holdout-max-tokens must not be negative, not {settings.holdout_max_tokens}")
    finder = Finder(settings)
    words = finder.by_word(settings.data)
    sources = list(itertools.chain(*words))
    read = partial(corpus_of, name=name_of(settings.data, sources), settings=settings, encoder=encoder)
    if valid_names := settings.valid_data or (settings.data if finder.has_validation(settings.data) else ()):
        valid_sources = finder.sources(valid_names, validation=True)
        corpus = read(_training_sources(sources, valid_sources, settings))
        return corpus, NOTHING, corpus_of(valid_sources, name_of(valid_names, valid_sources), settings, encoder)
    if settings.split_rule != "each-source":
        train, valid = old_splits.hold_out(sources, read, settings)
        return train, NOTHING, valid
    size = held_out_size(corpus := read(sources), settings)
    if settings.data:
        held = select_from_each(corpus, _first_documents(corpus, words), size, settings.holdout_max_tokens)
    else:  # The built-in corpus is a yardstick: `eval perplexity` scores any model on its end, whatever run made it.
        held = select_end(corpus, size)
    valid = corpus.only(held, f"held out from {corpus.name}")
    if len(corpus) - len(valid) < 2:
        raise too_little(corpus)
    if size and not len(valid):
        tell(f"warning: nothing is held out of {corpus.name}, which has no example to spare; give --valid-data")
    return corpus, held, valid


def _training_sources(sources: Sequence[Source], valid: Sequence[Source], settings: DataSettings) -> Sequence[Source]:
    """A validation source is not even converted for training. If there is no other, `without_copies` warns."""
    if settings.split_rule != "each-source":
        return old_splits.training_sources(sources, valid, settings)
    has_others = {source.identity for source in sources} - {source.identity for source in valid}
    return apart_from(sources, valid) if has_others else sources


def _first_documents(corpus: Corpus, words: Sequence[Sequence[Source]]) -> list[list[int]]:
    """For each word, the first document of each of its files. A prepared store knows the files it was made from."""
    firsts: list[int] = []
    before = 0
    for store in corpus.stores:
        firsts += [before + start for start in store.source_starts]
        before += len(store.offsets) - 1
    counts = [sum(len(source.source_starts) if isinstance(source, Store) else 1 for source in own) for own in words]
    return [firsts[low:high] for low, high in itertools.pairwise([0, *itertools.accumulate(counts)])]


def write_store(
    settings: DataSettings, tokenizer: Tokenizer | None, folder: Path, *, vocab_size: int | None = None
) -> Corpus:
    """Convert all of `--data` into one store that is itself a source. It replaces a store, and nothing else."""
    encoder, folder = make_encoder(settings, tokenizer, vocab_size), folder.expanduser().resolve()
    if folder in (path.resolve() for path in settings.named_files) and is_store(folder):
        raise UserError(f"{folder} is in --data, so it is not replaced; choose another --output-dir")
    # An earlier result inside the source folder is not a source.
    sources = [s for s in Finder(settings).sources(settings.data) if not (isinstance(s, Store) and _is_at(s, folder))]
    for source in sources:
        if isinstance(source, Store):
            _check_store(source, encoder)
            verify(source, settings)
    if repeated := repeats(sources):
        tell(f"warning: {repeated[0].name} is listed twice, so validate this store with --valid-data, not --holdout")
    with locked(folder):
        ours = set(FILES) if is_store(folder) else set()
        if folder.exists() and (not folder.is_dir() or {path.name for path in folder.iterdir()} - ours):
            raise UserError(f"{folder} exists and holds more than a token store; choose another --output-dir")
        with publishing(folder, folder=True) as draft:
            _convert(sources, draft, name_of(settings.data, sources), settings, encoder)
    vouch_for(store := open_store(folder), settings)
    return corpus_of([store], str(folder), settings, encoder)


def make_encoder(
    settings: DataSettings, tokenizer: Tokenizer | None, vocab_size: int | None, row_length: int | None = None
) -> Encoder:
    if settings.num_proc is not None and settings.num_proc < 1:
        raise UserError(f"--num-proc must be at least 1, not {settings.num_proc}")
    size = tokenizer.vocab_size if vocab_size is None and tokenizer else vocab_size
    if size is None or not 0 < size <= 1 << 32:
        raise UserError(f"reading data needs a tokenizer or a vocabulary size from 1 to 2^32, not {size}")
    templates = choose_templates(settings.chat_template, tokenizer)
    chat = Chat(templates, tokenizer) if templates and tokenizer else None
    return Encoder(tokenizer, size, settings.text_field, row_length, chat, settings.loss_masks)


def name_of(names: Sequence[str], sources: Sequence[Source]) -> str:
    """A dataset goes by the split that is read."""
    splits = [source for source in sources if isinstance(source, Split)]
    others = [name for name in map(os.fspath, names) if name not in {split.request.source for split in splits}]
    return some([*(split.name for split in splits), *others], 3) or BUILT_IN


def corpus_of(sources: Sequence[Source], name: str, settings: DataSettings, encoder: Encoder) -> Corpus:
    stores: list[Store] = []
    for is_prepared, group in itertools.groupby(sources, key=lambda source: isinstance(source, Store)):
        run: list[Any] = list(group)
        stores += run if is_prepared else [_cached(run, name, settings, encoder)]
        for store in run if is_prepared else ():
            verify(store, settings)
    if not stores:
        raise UserError(f"the corpus is empty: there are no files in {name}")
    for store in stores:
        _check_store(store, encoder)
        for note, origin in store.notes.items():
            tell(f"warning: {origin}: {note}")
    if not encoder.masks:
        stores = [dataclasses.replace(store, ignored=store.ignored[:0]) for store in stores]
    return Corpus(stores, encoder.tokenizer.eos_id if encoder.tokenizer else None, name)


def progress_bar(name: str, total: int | None, unit: str = "B") -> "tqdm[Any]":
    interval = 0.1 if sys.stderr.isatty() else 30  # a log file needs few lines
    return tqdm(desc=printable(name), total=total, unit=unit, unit_scale=True, delay=2, mininterval=interval)


def _is_at(store: Store, folder: Path) -> bool:
    return store.folder.resolve() == folder


def _check_store(store: Store, encoder: Encoder) -> None:
    if store.tokenizer and not encoder.for_text(str(store.folder)).matches(store.tokenizer):
        raise UserError(
            f"{store.folder} was prepared with another tokenizer, {store.tokenizer['name']}; "
            "name that one with --tokenizer, or prepare the store again"
        )
    if store.max_id >= encoder.vocab_size:
        raise UserError(f"{store.folder} holds token id {store.max_id}, outside the vocabulary of {encoder.vocab_size}")


def slot_of(sources: Sequence[File | Split], settings: DataSettings, encoder: Encoder) -> Path:
    """Each request has one slot, with a store for the files' present state, so that edits don't pile up copies."""
    own = encoder.tokenizer
    # A base model's tokenizer and its tuned model's may differ only in which tokens start and end a text.
    tokenizer = own and (own.fingerprint if own.is_bytes else [own.fingerprint, own.adds_bos, dict(own.named_tokens)])
    kinds = [[s.format, *map(os.path.realpath, s.paths)] if isinstance(s, File) else s.identity for s in sources]
    request = [1, kinds, tokenizer, encoder.dtype(is_text=False).name, encoder.field, encoder.row_length]
    if encoder.chat or not encoder.masks:
        request += [encoder.chat and encoder.chat.templates, encoder.masks]
    return cache_root(settings) / digest(request)


def _cached(sources: Sequence[File | Split], name: str, settings: DataSettings, encoder: Encoder) -> Store:
    slot = slot_of(sources, settings, encoder)
    paths = [path for source in sources for path in source.paths]
    stamps = stamps_of(paths)
    folder = slot / digest([_READERS, stamps])
    # With several ranks, what one of them has converted since the launch is fresh enough for the others.
    is_launched = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS") or 1) > 1
    oldest = (_LAUNCHED if is_launched else float("inf")) if settings.overwrite_cache else 0

    def usable() -> Store | None:
        try:
            store, is_fresh = open_store(folder), (folder / MANIFEST).stat().st_mtime >= oldest
            is_fresh &= len(store.source_starts) == len(sources)  # Earlier releases did not record where files start.
            if is_fresh:
                verify(store, settings)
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
        with filling_slot(folder) as draft:
            _convert(sources, draft, name, settings, encoder)
            if stamps_of(paths) != stamps:
                raise UserError(f"{name} changed while it was being read; run again once it is written")
        vouch_for(store := open_store(folder), settings)
        return store


def _convert(sources: Sequence[Source], folder: Path, name: str, settings: DataSettings, encoder: Encoder) -> None:
    def blocks(progress: Progress) -> Generator[Block, None, None]:
        for limit, group in itertools.groupby(sources, lambda s: s.request.tokens if isinstance(s, Split) else None):
            for run in ([source] for source in group) if limit else [group]:
                items = (item for source in run for item in read_source(source, encoder, progress))
                results: Any = run_in_order(items, encoder, settings.num_proc)
                with contextlib.closing(items), contextlib.closing(results):
                    yield from _up_to(limit, results) if limit else results

    identity = encoder.tokenizer.identity if encoder.tokenizer else None
    with progress_bar(f"Preparing {name}", size_of(sources)) as bar, contextlib.closing(blocks(bar.update)) as stream:
        write_blocks(folder, stream, identity, name)


def _up_to(tokens: int, blocks: Iterator[Block]) -> Iterator[Block]:
    for block in blocks:
        if len(block.ids) >= tokens:
            ignored = None if block.ignored is None else block.ignored[:tokens]
            yield block._replace(ids=block.ids[:tokens], ends=np.minimum(block.ends, tokens), ignored=ignored)
            return
        yield block
        tokens -= len(block.ids)
