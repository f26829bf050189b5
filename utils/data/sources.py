"""What the words after `--data` refer to."""

import functools
import itertools
import os
import re
import sysconfig
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import UserError
from .cache import tell
from .folders import File, find_files, listing, some
from .hub import Dataset, Split, parse_request
from .settings import DataSettings
from .store import Store

__all__ = ["BUILT_IN", "File", "Finder", "Source", "apart_from", "once_each", "repeats", "short_names"]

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


def repeats(sources: Sequence[Source]) -> list[Source]:
    """Those that occur more than once."""
    counts = Counter(source.identity for source in sources)
    return [source for source in sources if counts[source.identity] > 1]


def apart_from(sources: Sequence[Source], held_out: Sequence[Source]) -> list[Source]:
    """The training sources without those of validation, unless nothing would be left."""
    held = {source.identity for source in held_out}
    rest = [source for source in sources if source.identity not in held]
    if shared := [source.name for source in sources if source.identity in held]:
        effect = "is not trained on" if rest else "is all there is to train on: the validation loss is not held out"
        tell(f"warning: {some(shared, 3)} is in both --data and --valid-data, and {effect}")
    return rest or list(sources)


def once_each(sources: Sequence[Source]) -> list[Source]:
    return list({source.identity: source for source in sources}.values())


class Finder:
    """Turns names into sources. It opens each dataset once, however many of its splits are asked for."""

    def __init__(self, settings: DataSettings) -> None:
        self._settings = settings
        self._dataset = functools.cache(self._open)

    def sources(self, names: Sequence[str], *, validation: bool = False, evaluation: bool = False) -> list[Source]:
        return list(itertools.chain(*self.by_word(names, validation=validation, evaluation=evaluation)))

    def by_word(
        self, names: Sequence[str], *, validation: bool = False, evaluation: bool = False
    ) -> list[list[Source]]:
        """The sources that each name stands for."""
        if not names:
            return [list(_standard_library(Path(sysconfig.get_path("stdlib"))))]
        s = self._settings
        found: list[list[Source]] = []
        words = list(map(os.fspath, names))
        for name in words:
            if name.endswith(".idx") and name.removesuffix("idx") + "bin" in words:  # the shell expanded `corpus.*`
                continue
            if not (dataset := self._dataset(name)):
                found.append([*find_files(name, s)])
            elif validation:
                own = dataset.request.split if s.valid_data else None  # in --data, it names the training split
                found.append([dataset.split(own or s.valid_split, _VALIDATION, "--valid-split")])
            else:
                usual = ("test", *_VALIDATION, "train") if evaluation else ("train",)
                found.append([dataset.split(dataset.request.split or s.data_split, usual, "--data-split")])
        has_dataset = any(isinstance(own[0], Split) for own in found)
        if (s.data_split or s.data_config) and not validation and not has_dataset:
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
