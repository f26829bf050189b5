"""What the words after `--data` refer to."""

import functools
import glob
import itertools
import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import UserError
from .settings import DataFormat, DataSettings
from .store import Store, is_store, open_store
from .text import COMPRESSED, looks_like_text

BUILT_IN = "Python's standard library"
_BY_SUFFIX: dict[str, DataFormat] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet"}
_LITTER = re.compile(r"\..*|.*~|__pycache__|__MACOSX|Thumbs\.db|desktop\.ini|_SUCCESS", re.IGNORECASE)
_PAPERWORK = re.compile(r"(readme|licen[cs]e)(\.md|\.txt)?|dataset_infos?\.json", re.IGNORECASE)
_NOT_LIBRARY = re.compile(r"(site|dist)-packages|tests?|idle_test|config-.*|_sysconfigdata.*|sitecustomize\.py")
_VALIDATION = ("validation", "valid", "val", "dev")


@dataclass(frozen=True)
class File:
    path: Path
    format: DataFormat

    @property
    def lengths(self) -> Path | None:
        """The pickled document lengths beside a file of bare token ids."""
        if self.format not in ("uint16", "uint32"):
            return None
        path = self.path.with_name(self.path.name + ".len.pkl")
        return path if path.is_file() else None

    @property
    def paths(self) -> list[Path]:
        return [self.path, self.lengths] if self.lengths else [self.path]


@dataclass(frozen=True)
class Split:
    """One split of a Hugging Face dataset."""

    name: str
    rows: Any  # a datasets.Dataset

    @property
    def paths(self) -> list[Path]:
        return [Path(file["filename"]) for file in self.rows.cache_files]


Source = File | Split | Store


def natural_order(path: Path | str) -> tuple[list[list[int | str]], str]:
    """Case-blind, with numbers by value: chunk2 comes before Chunk10."""
    names = [re.split(r"([0-9]+)", name.casefold()) for name in Path(path).parts]
    return [[int(word) if at % 2 else word for at, word in enumerate(name)] for name in names], str(path)


def expand(name: str) -> list[Path]:
    """The path `name` if it exists, else what it matches as a glob."""
    path = Path(name).expanduser()
    if not name or path.exists():
        return [path] if name else []
    return sorted(map(Path, glob.glob(str(path), recursive=True)), key=natural_order)  # noqa: PTH207


def short_names(names: Sequence[str | Path]) -> list[str]:
    """A distinct word for each source, fit for a file's or a metric's name: `web/c4.jsonl.gz` is `c4`."""
    words: list[str] = []
    for name in names:
        literal = [part for part in Path(name).absolute().parts if not re.search(r"[*?]", part)]
        stem = re.sub(r"[^\w-]+", "_", literal[-1].lstrip(".").partition(".")[0])[:60].strip("_") or "source"
        options = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
        words.append(next(word for word in options if word.casefold() not in map(str.casefold, words)))
    return words


def cache_root(settings: DataSettings) -> Path:
    root = settings.cache_dir or os.environ.get("LONGZOO_CACHE") or "~/.cache/longzoo"
    return Path(root).expanduser().resolve() / "tokens"


class Finder:
    """Turns names into sources. It opens each dataset once, however many of its splits are asked for."""

    def __init__(self, settings: DataSettings) -> None:
        self._settings = settings
        self._cache = cache_root(settings)
        self._open = functools.cache(functools.partial(_open_dataset, config=settings.data_config))

    def sources(self, names: Sequence[str], *, validation: bool = False) -> list[Source]:
        if not names:
            return list(_standard_library(Path(sysconfig.get_path("stdlib"))))
        found: list[Source] = []
        for name in map(os.fspath, names):
            if self._is_dataset(name):
                found.append(self._split(name, validation))
                continue
            try:
                files = list(self._files(name))
            except OSError as error:
                raise UserError(f"cannot read {error.filename or name}: {error.strerror}") from error
            if not files:
                raise UserError(f"the corpus is empty: there are no files in {name}")
            found += files
        given = self._settings.data_split or self._settings.data_config
        if given and not validation and not any(isinstance(source, Split) for source in found):
            raise UserError(f"--data-split and --data-config need a Hugging Face dataset, which {names[0]} is not")
        return found

    def has_validation(self, names: Sequence[str]) -> bool:
        """Whether these are all datasets with a validation split other than the one that is trained on."""
        if not names or not all(map(self._is_dataset, map(os.fspath, names))):
            if self._settings.valid_split:
                raise UserError("--valid-split needs --data or --valid-data to name Hugging Face datasets")
            return False
        trained = (self._settings.data_split or "train").partition("[")[0]
        splits = [set(self._open(os.fspath(name))) for name in names]
        return bool(self._settings.valid_split) or (
            trained not in _VALIDATION and all(len(own) > 1 and own & set(_VALIDATION) for own in splits)
        )

    def _is_dataset(self, name: str) -> bool:
        path = Path(name).expanduser()
        if not path.exists():
            in_local_folder = "/" in name and path.parent.exists()
            is_file_name = path.suffix.lower() in (*_BY_SUFFIX, *COMPRESSED, ".txt", ".md", ".bin", ".csv")
            return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not in_local_folder and not is_file_name
        card = path / "README.md"  # of a copy of a hub repository
        declares_splits = card.is_file() and re.match(rb"(?s)---\s.*^configs:", card.read_bytes(), re.MULTILINE)
        return _is_saved_dataset(path) or bool(declares_splits)

    def _split(self, name: str, validation: bool) -> Split:
        splits = self._open(name)
        flag, wanted = ("--valid-split", self._settings.valid_split)
        if not validation:
            flag, wanted = ("--data-split", self._settings.data_split)
        usual = _VALIDATION if validation else ("train",)
        wanted = wanted or next((split for split in usual if split in splits), None)
        wanted = wanted or (next(iter(splits)) if len(splits) == 1 else usual[0])
        match = re.fullmatch(r"([^\[]+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?", wanted)
        if not match or match[1] not in splits:
            raise UserError(f"{name} has no split {wanted!r}; choose one of {', '.join(splits)} with {flag}")
        rows = splits[match[1]]
        bounds: list[Any] = [
            b and (round(int(b[:-1]) * len(rows) / 100) if b[-1] == "%" else int(b)) for b in match.groups()[1:]
        ]
        if match[2] or match[3]:
            rows = rows.select(range(len(rows))[slice(*bounds)])
        return Split(f"{name} ({wanted})", rows)

    def _files(self, name: str) -> Iterator[File | Store]:
        if not (matches := expand(name)):
            raise UserError(f"no file or folder matches {name!r}")
        folders = {match for match in matches if match.is_dir()}
        for match in matches:
            if folders.isdisjoint(match.parents):  # `**` also matches what is inside a matched folder
                yield from self._under(match, ())

    def _under(self, path: Path, above: tuple[Path, ...]) -> Iterator[File | Store]:
        if not path.is_dir():
            if not path.exists():
                raise UserError(f"{path} is a link to nothing; mend or remove it")
            if not path.is_file():
                raise UserError(f"{path} is a pipe or a device; save its content to a file")
            yield File(path, self._format(path))
        elif is_store(path):
            yield open_store(path)
        elif _is_saved_dataset(path):
            raise UserError(f"{path} is a saved dataset; name it in --data itself")
        elif (real := path.resolve()) != self._cache and real not in above:  # a link may lead back up
            entries = _listing(path)
            chunks = [entry for entry in entries if entry.name.lower().startswith("chunk") and entry.is_dir()]
            tokens = [file for chunk in chunks for file in self._token_files(_listing(chunk))]
            if tokens := tokens or self._token_files(entries):
                yield from tokens
                return
            found = [source for entry in entries for source in self._under(entry, (*above, real))]
            has_records = any(isinstance(s, Store) or s.format not in ("text", "raw") for s in found)
            for source in found:
                if not (has_records and isinstance(source, File) and _PAPERWORK.fullmatch(source.path.name)):
                    yield source

    def _token_files(self, entries: list[Path]) -> list[File]:
        files = [File(path, self._format(path)) for path in entries if path.name.endswith("data") and path.is_file()]
        return [file for file in files if file.format in ("uint16", "uint32")]

    def _format(self, path: Path) -> DataFormat:
        if self._settings.data_format != "auto":
            return self._settings.data_format
        if path.name.endswith("data") and (File(path, "uint16").lengths or not looks_like_text(path)):
            return "uint16"
        inner = Path(path.stem) if path.suffix.lower() in COMPRESSED else path
        return _BY_SUFFIX.get(inner.suffix.lower(), "text")


def _listing(folder: Path) -> list[Path]:
    names = [path.name for path in folder.iterdir() if not _LITTER.fullmatch(path.name)]
    return [folder / name for name in sorted(names, key=natural_order)]


def _standard_library(folder: Path) -> Iterator[File]:
    for path in _listing(folder):
        if _NOT_LIBRARY.fullmatch(path.name):
            continue
        if path.is_dir():
            yield from _standard_library(path)
        elif path.suffix == ".py" and path.is_file():
            yield File(path, "text")


def _is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or all(
        (path / n).is_file() for n in ("state.json", "dataset_info.json")
    )


def _open_dataset(name: str, config: str | None) -> dict[str, Any]:
    """The dataset's splits by name."""
    try:
        import datasets
    except ImportError as error:
        raise UserError(f"{name} is not a file; reading it as a dataset needs `pip install datasets`") from error
    path = Path(name).expanduser()
    try:
        if _is_saved_dataset(path):
            opened = datasets.load_from_disk(str(path), keep_in_memory=False)
        else:
            opened = datasets.load_dataset(str(path), config, keep_in_memory=False)
    except Exception as error:  # the hub client, datasets and Arrow share no error type
        reason = " ".join(str(error).split("\n")[:2]).strip() or type(error).__name__
        what = "cannot be read as a dataset" if path.exists() else "is not a file or folder, nor a dataset that loads"
        hint = " (--data-config names a subset)" if "config" in reason.lower() else ""
        raise UserError(f"{name} {what}{hint}: {reason}") from error
    return dict(opened) if isinstance(opened, dict) else {str(opened.split or "train"): opened}
