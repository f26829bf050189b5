"""Perplexity and bits per byte, by position or by length, and the bound of a diffusion model.

python eval/perplexity.py -m runs/mamba_infinite-demo --data books/valid
torchrun --local-addr 127.0.0.1 --nproc-per-node 8 eval/perplexity.py -m A -m B --data pile --output-file all.csv
"""

import dataclasses
import itertools
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from longzoo.eval.scoring.bound import Pieces, score_bound
from longzoo.eval.scoring.held_out import spread
from longzoo.eval.scoring.protocols import Scorer, Span, cut, text_span, text_tokens
from longzoo.eval.scoring.report import Curve, format_table, report_files, write_report
from longzoo.eval.scoring.rows import Score, position_buckets
from longzoo.eval.scoring.sizes import Measured, measure_text
from longzoo.files import claim
from longzoo.models.base import LanguageModel
from longzoo.models.d3pm import D3PM
from longzoo.models.generation import evaluating, require_room
from longzoo.models.limits import MAX_BATCH, MAX_LENGTH
from longzoo.models.loading import load_model
from longzoo.utils.cli import script
from longzoo.utils.command_line import read_flags
from longzoo.utils.config_file import read_values
from longzoo.utils.data import Corpus, DataSettings, load_corpora, load_corpus
from longzoo.utils.data.loading import corpus_of, make_encoder, name_of
from longzoo.utils.data.sources import Finder
from longzoo.utils.errors import UserError
from longzoo.utils.flags import check_limits, flag, setting
from longzoo.utils.inference import Dtype, device_for, plan_trained, require_extension, text_tokenizer
from longzoo.utils.plots import PlotFormat
from longzoo.utils.ranks import Ranks
from longzoo.utils.text import printable
from longzoo.utils.tokenizer import Tokenizer

ALIASES = {"m": "model", "d": "data", "dataset": "data", "tokenized": "data", "split": "data_split"} | {
    "s": "data_config",
    "subset": "data_config",
    "f": "text_field",
    "feature": "text_field",
}
LENGTH_FLAGS = ("min_tokens", "tokens_step", "truncate", "sliding_window")


@dataclasses.dataclass(kw_only=True)
class Settings(DataSettings):
    """Score models on all of --data or, without it, on the held-out part of the built-in corpus."""

    model: tuple[str, ...]
    """Model folders, runs, checkpoints or hub ids."""
    delta_ratio: tuple[float, ...] = ()
    """Score each Mamba at each of these scales of its step size."""
    by: Literal["position", "length"] | None = None
    """Default: length if one of the next four flags is given, else position."""
    min_tokens: int = setting(256, at_least=2, at_most=MAX_LENGTH)
    """The shortest length."""
    tokens_step: int | None = setting(None, at_least=1)
    """The distance between lengths. Default: they double."""
    truncate: bool = False
    """Score the start of each document, instead of all of it in sliding windows."""
    sliding_window: int = setting(256, at_least=1)
    """How far windows advance."""
    max_tokens: int | None = setting(None, at_least=2, at_most=MAX_LENGTH)
    """The longest length (8192). By position, the row length (whole documents); for diffusion, that of training."""
    dataset_min_tokens: int = setting(0, at_least=0)
    """Leave out shorter documents. Those too short for --max-tokens are always left out, and counted."""
    rows: Literal["documents", "pieces", "stream"] = "documents"
    """Score each document from its start, cut it into rows of --max-tokens, or join all documents first."""
    samples: int | None = setting(None, at_least=1)
    """Score only the first so many documents; of pieces, and for diffusion, so many rows at even distances."""
    steps: tuple[int, ...] = ()
    """Diffusion: give the bound of the sampler with each of these numbers of steps. Default: the timesteps."""
    draws: int = setting(4, at_least=1, at_most=MAX_BATCH)
    """Diffusion: noisy copies of each row."""
    seed: int = setting(0, at_least=0)
    """Diffusion: decides the noise."""
    batch_size: int = setting(8, at_least=1, at_most=MAX_BATCH)
    slice_length: int = setting(2048, at_least=1)
    """Tokens of each row that the model reads at once."""
    device: Literal["cpu", "cuda"] | None = None
    dtype: Dtype = "float32"
    """Of the weights; int8 runs on a CPU. Losses are always summed in float32 or wider."""
    output_file: Path | None = None
    """A .csv or .tsv of perplexities. A .json with every figure, a plot and its numbers go beside it."""
    plot_format: PlotFormat = "png"
    """The kind of file that the plot is saved as."""

    @property
    def lengths(self) -> list[int]:
        longest = self.max_tokens or 8192
        if self.tokens_step:
            return list(range(self.min_tokens, longest + 1, self.tokens_step))
        return [self.min_tokens << n for n in range((longest // self.min_tokens).bit_length())]

    @property
    def row_length(self) -> int | None:
        return max(self.lengths) if self.by == "length" else self.max_tokens


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    model: LanguageModel  # may be on the meta device
    load: Callable[[], LanguageModel]
    tokenizer: Tokenizer
    corpus: Corpus
    text: Measured


class Perplexity(NamedTuple):
    """Over all that was scored; by length or by steps, at the largest. Errors are standard errors between rows."""

    perplexity: float
    loss: float  # nats per token
    loss_error: float | None
    bits_per_byte: float
    tokens: int
    curve: Mapping[int, Score]  # by the last position of a range, by length, or by denoising steps
    notes: Sequence[str]

    def __float__(self) -> float:
        return self.perplexity


def make_settings(given: Mapping[str, Any]) -> Settings:
    settings, for_length = Settings(**given), [name for name in LENGTH_FLAGS if name in given]
    if for_length and settings.by == "position":
        raise UserError(f"{flag(for_length[0])} is for --by length")
    settings = dataclasses.replace(settings, by=settings.by or ("length" if for_length else "position"))
    check_limits(settings)
    if settings.tokens_step and (settings.max_tokens or 8192) - settings.min_tokens >= 10_000 * settings.tokens_step:
        raise UserError(f"--tokens-step {settings.tokens_step} makes more than 10,000 lengths; raise it")
    if settings.by == "length" and not settings.lengths:
        raise UserError(f"--min-tokens {settings.min_tokens} is above --max-tokens {settings.max_tokens or 8192}")
    if settings.rows == "pieces" and settings.row_length is None:
        raise UserError("--rows pieces needs --max-tokens")
    if "plot_format" in given and not settings.output_file:
        raise UserError("--plot-format needs --output-file, beside which the plot goes")
    require_extension(settings, "output_file", ".csv", ".tsv", ".json")
    return settings


def read_data(settings: Settings, tokenizer: Tokenizer) -> Corpus:
    if names := settings.valid_data:
        sources = Finder(settings).sources(names, validation=True)
        return corpus_of(sources, name_of(names, sources), settings, make_encoder(settings, tokenizer, None))
    return load_corpus(settings, tokenizer, evaluation=True) if settings.data else load_corpora(settings, tokenizer)[1]


def fitting_data(settings: Settings, name: str, model: LanguageModel, tokenizer: Tokenizer) -> tuple[Corpus, Measured]:
    corpus = read_data(settings, tokenizer)
    if isinstance(model, D3PM):
        if corpus.has_masks:
            raise UserError(f"{name} is a diffusion model, whose bound counts prompts too; give --no-loss-masks")
        for steps in settings.steps:
            model.process.grid(steps)
    elif (limit := model.max_length) and (settings.row_length or len(corpus)) - 1 > limit:
        raise UserError(f"{name} takes rows of at most {limit + 1} tokens; set --max-tokens to that or less")
    if not (settings.data or settings.valid_data):  # the built-in held-out part begins elsewhere under each tokenizer
        return corpus, Measured(corpus, tokenizer)
    return corpus, measure_text(corpus, tokenizer, partial(read_data, settings))


def plan_entries(settings: Settings) -> Iterator[Entry]:
    """Every model and its data are checked before the first is scored."""
    dtype = getattr(torch, settings.dtype)
    device = device_for(dtype, settings.device)
    for source in dict.fromkeys(settings.model):
        plan, tokenizer = plan_trained(source, settings.tokenizer, device, dtype)
        corpus, text = fitting_data(settings, source, plan.model, tokenizer)
        if settings.delta_ratio and hasattr(plan.model.config, "delta_ratio"):
            for ratio in dict.fromkeys(settings.delta_ratio):
                swept = plan_trained(source, settings.tokenizer, device, dtype, delta_ratio=ratio)[0]
                name = f"{source} delta_ratio={ratio:g}"
                yield Entry(name, swept.model, partial(swept.load, dtype, device), tokenizer, corpus, text)
        else:
            yield Entry(source, plan.model, partial(plan.load, dtype, device), tokenizer, corpus, text)


def choose_documents(settings: Settings, entries: Sequence[Entry], notes: list[str]) -> list[int]:
    """Those that are long enough under every tokenizer, so that all models and lengths are scored on the same text."""

    def needed(entry: Entry) -> int:
        return max(settings.dataset_min_tokens, text_tokens(settings.row_length or 2, entry.tokenizer))

    def is_long(entry: Entry, document: int) -> bool:
        start, stop = text_span(entry.corpus, entry.tokenizer, document)
        return stop - start >= needed(entry)

    corpus, need = entries[0].corpus, max(map(needed, entries))
    if any(entry.corpus.document_count != corpus.document_count for entry in entries):
        raise UserError("the held-out part differs between these tokenizers; name the text with --data")
    found = (index for index in range(corpus.document_count) if all(is_long(entry, index) for entry in entries))
    chosen = list(itertools.islice(found, settings.samples if settings.rows == "documents" else None))
    if not chosen:
        raise UserError(
            f"none of the {corpus.document_count:,} documents of {corpus.name} has {need:,} tokens; "
            "lower --max-tokens or --dataset-min-tokens, or join documents with --rows stream"
        )
    seen = chosen[-1] + 1 if len(chosen) == settings.samples and settings.rows == "documents" else corpus.document_count
    if seen > len(chosen):
        notes.append(f"left out {seen - len(chosen):,} of {seen:,} documents, which have fewer than {need:,} tokens")
    return chosen


def choose_spans(settings: Settings, entry: Entry, documents: Sequence[int], notes: list[str]) -> list[Span]:
    size = settings.row_length and text_tokens(settings.row_length, entry.tokenizer)
    spans = [text_span(entry.corpus, entry.tokenizer, index) for index in documents] or [(0, len(entry.corpus))]
    if settings.rows != "documents" and size:
        total, spans = sum(stop - start for start, stop in spans), cut(spans, size)
        if not spans:
            raise UserError(f"{entry.corpus.description} is shorter than one row; lower --max-tokens")
        if rest := total - size * len(spans):
            notes.append(f"{entry.name}: left out {rest:,} tokens that do not fill a row of {size:,}")
        spans = [spans[index] for index in spread(len(spans), settings.samples)]
    if settings.samples and len(spans) < settings.samples:
        notes.append(f"{entry.name}: only {len(spans):,} of the {settings.samples:,} samples asked for exist")
    return spans


def score_causal(settings: Settings, entry: Entry, scorer: Scorer, spans: Sequence[Span]) -> Curve:
    vocabulary, lengths = entry.tokenizer.fingerprint, settings.lengths
    length = max(min(stop - start, settings.row_length or stop) for start, stop in spans)
    rows = min(settings.batch_size, -(-len(spans) // scorer.ranks.world_size))
    require_room(scorer.model, rows, length)  # `predict` keeps its slices small
    if settings.by == "length":
        if settings.truncate:
            scores = scorer.truncated(spans, lengths)
        else:
            scores = [scorer.sliding(spans, length, settings.sliding_window) for length in lengths]
        return Curve(entry.name, "length", vocabulary, dict(zip(lengths, scores, strict=True)))
    if settings.max_tokens:
        spans = [(start, start + text_tokens(settings.max_tokens, entry.tokenizer)) for start, _ in spans]
    longest = max(stop - start for start, stop in spans) - text_tokens(0, entry.tokenizer)
    buckets = position_buckets(longest)
    *scores, overall = scorer.by_position(spans, [*buckets, (1, longest)])
    by_last = {stop - 1: score for (_, stop), score in zip(buckets, scores, strict=True)}
    return Curve(entry.name, "position", vocabulary, by_last, overall)


def score_diffusion(settings: Settings, entry: Entry, model: D3PM, ranks: Ranks, notes: list[str]) -> Curve:
    trained = model.config.seq_length
    pieces = Pieces(entry.corpus, (settings.by == "position" and settings.max_tokens) or trained)
    notes.append(
        f"{entry.name} was trained on rows of {trained:,} tokens. Every document is cut into rows of "
        f"{pieces.length:,}, of which {pieces.short:,} of {len(pieces):,} are shorter as their document ends"
    )
    require_room(model, min(settings.batch_size, settings.samples or len(pieces), len(pieces)), pieces.length)
    options: dict[str, Any] = {
        "text": entry.text,
        "draws": settings.draws,
        "seed": settings.seed,
        "batch_size": settings.batch_size,
    }
    scores = {
        steps: score_bound(model, pieces, entry.tokenizer, ranks, rows=settings.samples, steps=steps, **options)
        for steps in settings.steps or [model.process.timesteps]
    }
    return Curve(entry.name, "steps", entry.tokenizer.fingerprint, scores)


def score_entries(settings: Settings, entries: Sequence[Entry], ranks: Ranks, notes: list[str]) -> Iterator[Curve]:
    """Mistakes are raised at once. Each model is loaded and scored when its curve is asked for."""
    causal = [entry for entry in entries if entry.model.causal]
    if settings.delta_ratio and not any(hasattr(entry.model.config, "delta_ratio") for entry in entries):
        raise UserError("--delta-ratio is for Mamba models, and none of these is one")
    if settings.steps and len(causal) == len(entries):
        raise UserError("--steps is for diffusion models, and none of these is one")
    if not causal and (settings.by == "length" or settings.dataset_min_tokens or settings.rows != "documents"):
        raise UserError("a diffusion model is scored on all documents, in rows of --max-tokens, and not by length")
    documents = choose_documents(settings, causal, notes) if causal and settings.rows != "stream" else []
    spans = {entry.name: choose_spans(settings, entry, documents, notes) for entry in causal}

    def score(entry: Entry) -> Curve:
        if isinstance(model := entry.load(), D3PM):
            curve = score_diffusion(settings, entry, model, ranks, notes)
        else:
            scorer = Scorer(model, entry.tokenizer, entry.text, ranks, settings.batch_size, settings.slice_length)
            curve = score_causal(settings, entry, scorer, spans[entry.name])
        if entry.text.estimated and not entry.tokenizer.is_bytes and entry.tokenizer.reads_text:
            notes.append(f"{entry.name}: the text itself is not at hand, so bytes are counted from the tokens")
        if entry.corpus.has_masks and model.causal:
            notes.append(f"{entry.name}: only answers are scored, as the data has loss masks (--no-loss-masks)")
        return curve

    return map(score, entries)


def evaluate(settings: Settings, ranks: Ranks, device: torch.device) -> None:
    with ranks.starting():
        entries, notes, curves = list(plan_entries(settings)), list[str](), []
        if settings.output_file and ranks.is_main:
            both_kinds = len({entry.model.causal for entry in entries}) > 1
            claim(*report_files(settings.output_file, both_kinds, settings.plot_format), inputs=settings.named_files)
    scores = score_entries(settings, entries, ranks, notes)
    with ranks.connect(device):
        for entry, curve in zip(entries, scores, strict=True):
            curves.append(curve)
            if ranks.is_main:
                print(f"{printable(entry.corpus.description)}\n{format_table(curve)}\n", flush=True)
    if ranks.is_main:
        print("± is one standard error between rows.", *(f"note: {printable(note)}" for note in notes), sep="\n")
        if settings.output_file:
            scored = list(dict.fromkeys(entry.corpus.name for entry in entries))  # with a dataset's split and commit
            write_report(settings.output_file, curves, vars(settings) | {"scored_data": scored}, notes)


def perplexity(
    model: LanguageModel | str | os.PathLike[str], text: Any = None, *, tokenizer: Any = None, **flags: Any
) -> Perplexity:
    """Score one model on `text`, a string or a list of strings or of rows of ids, or else on the sources in `data=`.

    The other keyword arguments are this command's flags. A mistake raises `ValueError`.
    """
    if isinstance(text, os.PathLike):
        text, flags = None, {"data": text, **flags}
    if unfit := flags.keys() & {"delta_ratio", "device", "dtype", "output_file", "plot_format"}:
        raise UserError(f"{min(unfit)} is for the command; load_model takes device, dtype and delta_ratio")
    if (text is None) != bool(flags.get("data") or flags.get("valid_data")):
        raise UserError("give either text, or data= with files, folders or datasets")
    loaded = load_model(model) if isinstance(model, str | os.PathLike) else model
    with tempfile.TemporaryDirectory() as folder, evaluating(loaded):
        if text is not None:
            rows = [text] if isinstance(text, str) else text.tolist() if hasattr(text, "tolist") else text
            records = ({"text" if isinstance(row, str) else "input_ids": row} for row in rows)
            (file := Path(folder, "text.jsonl")).write_text("\n".join(map(json.dumps, records)))
            flags |= {"data": file, "cache_dir": folder}
        settings = make_settings(read_values(Settings, {**flags, "model": "the model"}, ALIASES))
        own, notes = text_tokenizer(loaded, tokenizer, needs_text=False), list[str]()
        entry = Entry("the model", loaded, lambda: loaded, own, *fitting_data(settings, "the model", loaded, own))
        [curve] = score_entries(settings, [entry], Ranks(), notes)
    score = curve.overall or curve.scores[max(curve.scores)]
    return Perplexity(
        score.perplexity, score.loss, score.loss_error, score.bits_per_byte, score.tokens, curve.scores, notes
    )


@script
def main(argv: Sequence[str] | None = None) -> None:
    settings, ranks = make_settings(read_flags(Settings, argv, ALIASES)), Ranks.detect()
    evaluate(settings, ranks, ranks.claim_device(device_for(getattr(torch, settings.dtype), settings.device).type))


if __name__ == "__main__":
    main()
