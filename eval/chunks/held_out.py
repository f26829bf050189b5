"""What a run in chunks holds out, and its loss by source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...models.base import LanguageModel
from ...utils.data import Corpus, DataSettings, load_corpora, load_corpus
from ...utils.data.loading import corpus_of, load_mixture, make_encoder
from ...utils.data.sources import File, Finder, Source, short_names
from ...utils.flags import setting
from ...utils.ranks import Ranks
from ...utils.tokenizer import Tokenizer
from ..scoring.held_out import spread, tally_rows, tile
from ..scoring.rows import Row, Score, Tally
from .files import Converter, chunks_home, find_chunk_files


@dataclass(kw_only=True)
class ChunkSettings(DataSettings):
    seq_length: int = 2048
    """Tokens per row."""
    data_weights: tuple[float, ...] = ()
    n_chunks: int | None = setting(None, at_least=1, may_change=True)  # a resume compares the chunks by their rows
    """Train on the first so many files train_{c}.jsonl (default: all), or cut other data into so many chunks."""
    train_examples_per_chunk: int | None = setting(None, at_least=1)
    """Rows per chunk. Files are then checked when their turn comes instead of being counted at the start."""
    keep_converted: bool = setting(True, may_change=True)
    """Keep a chunk's token store in the cache once it has been trained on."""


@dataclass(frozen=True)
class HeldOut:
    """One source's validation data."""

    corpus: Corpus
    picked: Sequence[int] | None = None  # only these of its ready-made rows

    @property
    def fingerprint(self) -> str:
        return self.corpus.fingerprint + ("" if self.picked is None else f"/{len(self.picked)}")

    def rows(self, length: int, most_tokens: int | None = None, resets: bool = False) -> list[Row]:
        """Ready-made rows one by one, since neighbours are unrelated; other data as one stream."""
        corpus, size, most = self.corpus, length + 1, most_tokens and max(most_tokens, length)
        if corpus.is_text or len(corpus) != corpus.document_count * size or corpus.document_span(0) != (0, size):
            return tile(corpus, length, most, resets)
        own = range(corpus.document_count) if self.picked is None else self.picked
        return [Row(corpus, own[at] * size, (own[at] + 1) * size) for at in spread(len(own), most and most // length)]


@dataclass(frozen=True)
class _Packed:
    """A corpus whose documents start after each end token, as they do inside a ready-made row."""

    corpus: Corpus
    eos_id: int

    def read(self, start: int, length: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        behind = min(1, start)
        ids = self.corpus.read(start - behind, length + behind)[0]
        return ids[behind:], np.pad(ids == self.eos_id, (1, 0))[behind:-1]

    def ignored(self, start: int, length: int) -> NDArray[np.bool_]:
        return self.corpus.ignored(start, length)


def score_sources(
    model: LanguageModel,
    sources: Mapping[str, HeldOut],
    tokenizer: Tokenizer,
    ranks: Ranks,
    *,
    length: int,
    most_tokens: int | None,
    batch_size: int,
    mask_documents: bool | None,
) -> tuple[Score, dict[str, Score]]:
    """The overall score and each source's. Sources share `most_tokens` equally. All ranks must call this."""
    total, scores = Tally(), {}
    for name, held in sources.items():
        resets_examples = held.corpus.has_masks and mask_documents is None
        rows = held.rows(length, most_tokens and max(1, most_tokens // len(sources)), resets_examples)
        if mask_documents and tokenizer.eos_id is not None:
            rows = [replace(row, source=_Packed(held.corpus, tokenizer.eos_id), resets=True) for row in rows]
        tally = tally_rows(model, rows, tokenizer, ranks, batch_size, length)
        total.sums += tally.sums
        scores[name] = tally.score()
    return total.score(), scores


def open_held_out(settings: ChunkSettings, tokenizer: Tokenizer, vocab_size: int) -> dict[str, HeldOut]:
    """What `open_chunks` holds out, without reading more of the training data than that takes."""
    if settings.valid_data:
        return _by_source(settings, tokenizer, vocab_size)
    if files := find_chunk_files(settings):
        return held_out_from_files(files, settings, tokenizer, vocab_size)
    return corpus_and_held_out(settings, tokenizer, vocab_size)[1]


def held_out_from_files(
    files: list[Path], settings: ChunkSettings, tokenizer: Tokenizer, vocab_size: int
) -> dict[str, HeldOut]:
    beside = chunks_home(files) / "valid"
    if settings.valid_data or beside.is_dir():
        return _by_source(replace(settings, valid_data=settings.valid_data or (str(beside),)), tokenizer, vocab_size)
    if not settings.holdout:
        return {}
    size = settings.seq_length + 1
    first = Converter(settings, vocab_size, size).open(files[0])
    count = min(int(first.document_count * settings.holdout), settings.holdout_max_tokens // size)
    # At even distances, because a chunk's sources lie one after another.
    return {"held_out": HeldOut(first, spread(first.document_count, count))} if count else {}


def corpus_and_held_out(
    settings: ChunkSettings, tokenizer: Tokenizer, vocab_size: int
) -> tuple[Corpus, dict[str, HeldOut]]:
    if settings.data_weights:
        mixture, held_out = load_mixture(settings, settings.data_weights, tokenizer, vocab_size=vocab_size)
        own = {name: HeldOut(corpus) for name, corpus in held_out.sources.items()}
        return mixture, _by_source(settings, tokenizer, vocab_size) if settings.valid_data else own
    if not settings.valid_data:
        corpus, valid = load_corpora(settings, tokenizer, vocab_size=vocab_size)
        return corpus, {"held_out": HeldOut(valid)} if len(valid) > 1 else {}
    return load_corpus(settings, tokenizer, vocab_size=vocab_size), _by_source(settings, tokenizer, vocab_size)


def _by_source(settings: ChunkSettings, tokenizer: Tokenizer, vocab_size: int) -> dict[str, HeldOut]:
    """Each name in --valid-data is a source, but in a folder of JSONL files each file is."""
    finder, encoder = Finder(settings), make_encoder(settings, tokenizer, vocab_size)
    groups: list[tuple[str, list[Source]]] = []
    for name in settings.valid_data:
        found = finder.sources([name], validation=True)
        files = [source for source in found if isinstance(source, File) and source.format == "jsonl"]
        groups += [(str(file.path), [file]) for file in files] if len(files) == len(found) else [(name, found)]
    labels = short_names([name for name, _ in groups])
    return {
        label: HeldOut(corpus_of(found, name, settings, encoder))
        for label, (name, found) in zip(labels, groups, strict=True)
    }
