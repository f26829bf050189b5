"""What the words after `--data` refer to."""

import functools
import itertools
import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import UserError
from .folders import File, find_files, listing
from .hub import Dataset, Split, parse_request
from .settings import DataSettings
from .store import Store

__all__ = ["BUILT_IN", "File", "Finder", "Source", "short_names"]

BUILT_IN = "Python's standard library"
_NOT_LIBRARY = re.compile(r"(site|dist)-packages|tests?|idle_test|config-.*|_sysconfigdata.*|sitecustomize\.py")
_VALIDATION = ("validation", "valid", "val", "dev")

Source = File | Split | Store


def short_names(names: Sequence[str | Path]) -> list[str]:
    """A distinct word for each source, fit for a file's or a metric's name: `web/c4.jsonl.gz` is `c4`."""
    words: list[str] = []
    for name in names:
        literal = [part for part in Path(name).absolute().parts if not re.search(r"[*?]", part)]
        stem = re.sub(r"[^\w-]+", "_", literal[-1].lstrip(".").partition(".")[0])[:60].strip("_") or "source"
        options = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
        words.append(next(word for word in options if word.casefold() not in map(str.casefold, words)))
    return words


class Finder:
    """Turns names into sources. It opens each dataset once, however many of its splits are asked for."""

    def __init__(self, settings: DataSettings) -> None:
        self._settings = settings
        self._dataset = functools.cache(self._open)

    def sources(self, names: Sequence[str], *, validation: bool = False, evaluation: bool = False) -> list[Source]:
        if not names:
            return list(_standard_library(Path(sysconfig.get_path("stdlib"))))
        s = self._settings
        found: list[Source] = []
        words = list(map(os.fspath, names))
        for name in words:
            if name.endswith(".idx") and name.removesuffix("idx") + "bin" in words:  # the shell expanded `corpus.*`
                continue
            if not (dataset := self._dataset(name)):
                found += find_files(name, s)
            elif validation:
                own = dataset.request.split if s.valid_data else None  # in --data, it names the training split
                found.append(dataset.split(own or s.valid_split, _VALIDATION, "--valid-split"))
            else:
                usual = ("test", *_VALIDATION, "train") if evaluation else ("train",)
                found.append(dataset.split(dataset.request.split or s.data_split, usual, "--data-split"))
        if (s.data_split or s.data_config) and not validation and not any(isinstance(f, Split) for f in found):
            raise UserError(f"--data-split and --data-config need a Hugging Face dataset, which {names[0]} is not")
        return found

    def has_validation(self, names: Sequence[str]) -> bool:
        """Whether these are all datasets with a validation split other than the one that is trained on."""
        datasets = list(filter(None, map(self._dataset, map(os.fspath, names))))
        if not names or len(datasets) < len(names):
            if self._settings.valid_split:
                raise UserError("--valid-split needs --data or --valid-data to name Hugging Face datasets")
            return False
        return bool(self._settings.valid_split) or all(
            (dataset.request.split or self._settings.data_split or "train").partition("[")[0] not in _VALIDATION
            and len(dataset.splits) > 1
            and dataset.splits.keys() & _VALIDATION
            for dataset in datasets
        )

    def _open(self, name: str) -> Dataset | None:
        request = parse_request(name, self._settings.data_config)
        return Dataset(request, self._settings) if request else None


def _standard_library(folder: Path) -> Iterator[File]:
    for path in listing(folder):
        if _NOT_LIBRARY.fullmatch(path.name):
            continue
        if path.is_dir():
            yield from _standard_library(path)
        elif path.suffix == ".py" and path.is_file():
            yield File(path, "text")
