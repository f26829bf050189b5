"""Convert data ahead of training, deal it into Amber's chunks, or check chunks."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from longzoo.eval.chunks.files import chunks_home, find_chunk_files, read_manifest
from longzoo.train.papers.amber.mixing import check_chunk, plan_deals, refuse_used_folder, write_chunks
from longzoo.utils.cli import script
from longzoo.utils.command_line import parse
from longzoo.utils.data import Corpus, DataSettings, load_corpora, write_store
from longzoo.utils.data.loading import corpus_of, make_encoder, name_of, progress_bar
from longzoo.utils.data.preview import preview
from longzoo.utils.data.sources import File, Finder, repeats, short_names
from longzoo.utils.errors import UserError
from longzoo.utils.flags import flag, setting
from longzoo.utils.text import encodable, printable
from longzoo.utils.tokenizer import Tokenizer, load_tokenizer

AMBER_LENGTH = 2048
UNEVEN = 0.01  # a source's share of a chunk may differ by this much from its share of all


@dataclass(kw_only=True)
class Settings(DataSettings):
    """Convert --data into the cache or, with --output-dir, into a token store that is itself a valid --data.

    With --n-chunks, deal each source of --data into equally mixed chunks instead. With --check, check such chunks.
    """

    tokenizer: str | None = None
    """bytes, a folder or a hub id. Default: bytes, unless --vocab-size is given."""
    vocab_size: int | None = setting(None, at_least=1)
    """Token ids must lie below this. Default: the tokenizer's size."""
    output_dir: Path | None = None
    """Where the store or the chunks go."""
    n_chunks: int | None = setting(None, at_least=1)
    """Write this many files train/train_{c}.jsonl, and valid/{source}.jsonl."""
    seq_length: int | None = setting(None, at_least=1)
    """A chunk's rows hold one id more than this. Default: 2048."""
    source_names: tuple[str, ...] = ()
    """A name for each source of --data. Default: the file's or folder's."""
    valid_rows: int | None = setting(None, at_least=0)
    """Random rows to hold out of each source. Default: the share --holdout, at most 102,400."""
    seed: int = setting(11111, at_least=0)
    """Decides which rows are held out."""
    check: bool = False
    """Report the bad lines and the mix of the chunks in --data."""
    show: int | None = setting(None, at_least=1)
    """Also print this many of the first rows as the model will get them, with the learned part marked."""


def say(message: str) -> None:
    print(encodable(printable(message)))


def convert(settings: Settings, tokenizer: Tokenizer | None) -> None:
    if settings.output_dir:
        corpus = write_store(settings, tokenizer, settings.output_dir, vocab_size=settings.vocab_size)
        show(corpus, tokenizer, settings.show)
        say(corpus.description)
        return
    corpora = load_corpora(settings, tokenizer, vocab_size=settings.vocab_size)
    show(corpora[0].whole(), tokenizer, settings.show)  # the held-out part may begin within the first rows
    for corpus in corpora:
        say(corpus.description)
    say("Cached: a script with the same --data and tokenizer starts at once")


def show(corpus: Corpus, tokenizer: Tokenizer | None, rows: int | None) -> None:
    for index in range(min(rows or 0, corpus.document_count)):
        say(preview(corpus, index, tokenizer))


def deal(settings: Settings, tokenizer: Tokenizer | None, chunks: int) -> None:
    if settings.output_dir is None:
        raise UserError("--n-chunks needs --output-dir")
    folder = settings.output_dir.expanduser().resolve()
    refuse_used_folder(folder)
    groups: list[tuple[str, ...]] = [(source,) for source in settings.data] or [()]
    names = settings.source_names or short_names(settings.data) or ["python"]
    is_distinct = len({name.casefold() for name in names}) == len(names) == len(groups)
    if not is_distinct or not all(re.fullmatch(r"[\w-]{1,80}", name) for name in names):
        raise UserError(f"--source-names needs {len(groups)} distinct names made of letters, digits, - and _")
    row_length = (settings.seq_length or AMBER_LENGTH) + 1
    finder, encoder = Finder(settings), make_encoder(settings, tokenizer, settings.vocab_size)
    found = [finder.sources(group) for group in groups]
    corpora = [corpus_of(own, name_of(group, own), settings, encoder) for group, own in zip(groups, found, strict=True)]
    holds_out = settings.holdout if settings.valid_rows is None else settings.valid_rows
    if holds_out and (repeats([*itertools.chain(*found)]) or repeats([s for own in corpora for s in own.stores])):
        raise UserError(
            f"--data {' '.join(settings.data)} lists a source twice, whose held-out rows would be trained on; "
            "list it once, or give --valid-rows 0"
        )
    layout = {"row_length": row_length, "chunks": chunks, "seed": settings.seed}
    sources = dict(zip(names, corpora, strict=True))
    deals = plan_deals(sources, valid_rows=settings.valid_rows, holdout=settings.holdout, **layout)
    write_chunks(folder, deals, tokenizer, num_proc=settings.num_proc, **layout)
    shares = {name: own.share for name, own in deals.items()}
    rows = sum(share.rows_per_chunk for share in shares.values())
    for name, share in shares.items():
        say(
            f"{name}: {share.rows_per_chunk:,} rows in each chunk ({share.rows_per_chunk / rows:.1%}), "
            f"{share.valid_rows:,} held out, {share.dropped_tokens:,} tokens left over and dropped"
        )
    say(f"{folder}: {chunks} chunks of {rows:,} rows of {row_length:,} tokens")


def check(settings: Settings) -> None:
    if not (chunks := find_chunk_files(settings)):
        raise UserError("--check needs --data to name files train_{c}.jsonl of token ids, or their folder")
    home = chunks_home(chunks)
    manifest = read_manifest(home)
    named = settings.tokenizer or (home / "tokenizer" if manifest.get("tokenizer") else None)
    vocab_size = settings.vocab_size or (load_tokenizer(named).vocab_size if named else None)
    if vocab_size is None:
        say("warning: with neither --tokenizer nor --vocab-size, ids are not checked against a vocabulary")
    length = settings.seq_length or manifest.get("seq_length", AMBER_LENGTH)
    encoder = make_encoder(settings, None, vocab_size or 1 << 32, length + 1)
    valid = settings.valid_data or [str(path) for path in sorted((home / "valid").glob("*.[jJ][sS][oO][nN]*"))]
    found = Finder(settings).sources(valid, validation=True) if valid else []
    files = [*chunks, *(source.path for source in found if isinstance(source, File))]
    reports = {}
    with progress_bar("Checking", sum(file.stat().st_size for file in files)) as bar:
        for file in files:
            report = reports[file] = check_chunk(file, encoder, settings.num_proc, bar.update)
            rows = report.mix.total()
            shares = ", ".join(f"{name} {count / rows:.1%}" for name, count in sorted(report.mix.items()))
            summary = f"{file}: {rows:,} good rows, {report.bad:,} bad" + (f"; {shares}" if shares else "")
            bar.write(printable("\n  ".join([summary, *report.problems])))
    overall = sum((reports[file].mix for file in chunks), Counter())
    for file in chunks:
        mix, rows = reports[file].mix, reports[file].mix.total()
        gaps = {name: mix[name] / rows - count / overall.total() for name, count in overall.items() if rows}
        name = max(gaps, key=lambda name: abs(gaps[name]), default=None)
        if name is not None and abs(gaps[name]) > UNEVEN:
            say(
                f"warning: {file} is unevenly mixed: {name} is {mix[name] / rows:.1%} of it "
                f"but {overall[name] / overall.total():.1%} of all chunks"
            )
    if bad := [file for file in files if reports[file].bad]:
        raise UserError(f"{len(bad)} of {len(files)} files have bad lines, first {reports[bad[0]].problems[0]}")
    say(f"All {overall.total():,} rows of {len(chunks)} chunks are well formed")


def refuse_idle_flags(settings: Settings) -> None:
    """A flag that the chosen job would ignore is a misunderstanding."""
    dealing, validating = ("n_chunks", "source_names", "valid_rows"), ("valid_data", "valid_split")
    idle: Sequence[str]
    if settings.check:
        job, idle = "with --check", (*dealing, "output_dir", "show")
    elif settings.n_chunks:
        job, idle = "with --n-chunks, which holds out rows of --data", (*validating, "show")
    elif settings.output_dir and (settings.valid_data or settings.valid_split):
        job, idle = "with --output-dir; prepare a second store from the validation data", validating
    else:
        job, idle = "without --n-chunks", (*dealing, "seq_length")
    for field in idle:
        if getattr(settings, field) not in (None, ()):
            raise UserError(f"{flag(field)} has no use {job}")


@script
def main(argv: Sequence[str] | None = None) -> None:
    settings = parse(Settings, argv, aliases={"chunks": "n_chunks"})
    refuse_idle_flags(settings)
    if settings.check:
        check(settings)
        return
    name = settings.tokenizer or (None if settings.vocab_size else "bytes")
    tokenizer = load_tokenizer(name) if name else None
    if settings.n_chunks:
        deal(settings, tokenizer, settings.n_chunks)
    else:
        convert(settings, tokenizer)


if __name__ == "__main__":
    main()
