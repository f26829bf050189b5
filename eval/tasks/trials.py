"""What eval/passkey.py, ruler.py and synthetic.py share: flags, batches of trials, and the report."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from ...files import write_json
from ...models.base import LanguageModel
from ...models.generation import require_room
from ...models.limits import MAX_BATCH, MAX_LENGTH, require_memory
from ...utils.data import DataSettings
from ...utils.errors import UserError
from ...utils.flags import check_limits, setting
from ...utils.inference import Dtype, open_model
from ...utils.plots import PlotFormat
from ...utils.text import printable
from ...utils.tokenizer import Tokenizer
from .answers import check_reads

FORMAT_VERSION = 1
BATCH_TOKENS = 2**14  # in one forward pass, unless --batch-size says otherwise
T = TypeVar("T")


@dataclass(kw_only=True)
class Trials:
    model: str
    """A model folder, a run, a checkpoint or a hub id."""
    lengths: tuple[int, ...] = (1024, 4096, 16384)
    """Row lengths in tokens."""
    trials: int = setting(5, at_least=1, at_most=2**20)
    """Fresh trials in each cell."""
    seed: int = setting(0, at_least=0)
    """Decides the rows."""
    batch_size: int | None = setting(None, at_least=1, at_most=MAX_BATCH)
    """Trials at a time. Default: as many as make 16,384 tokens."""
    slice_length: int = setting(4096, at_least=1)
    """Tokens of a row that the model reads in one call."""
    device: str | None = None
    """Default: cuda if there is a GPU."""
    dtype: Dtype = "float32"
    """Of the weights; int8 runs on a CPU. Losses are always summed in float32 or wider."""
    delta_ratio: float | None = None
    """Mamba: scale the step size."""
    offloading_to_cpu: bool = False
    """RAMba: keep keys and values in host memory."""
    offload_dir: Path | None = None
    """RAMba: keep them in a temporary file in this folder."""
    flash_inference: bool = False
    """RAMba: skip retrieval on the prompt but for its last token, an approximation."""
    plot_format: PlotFormat = "png"
    """The kind of file that the plot is saved as."""

    def check(self) -> None:
        check_limits(self)
        for length in self.lengths:
            if not 1 <= length <= MAX_LENGTH:
                raise UserError(f"--lengths must be from 1 to {MAX_LENGTH:,} tokens, not {length:,}")

    def open_model(self, name: str | None = None) -> tuple[LanguageModel, Tokenizer]:
        """With the tokenizer called `name`, or its own."""
        names = ("offloading_to_cpu", "flash_inference")
        overrides: dict[str, Any] = {name: True for name in names if getattr(self, name)}
        if self.offload_dir is not None:
            overrides["offload_dir"] = str(self.offload_dir)
        if self.delta_ratio is not None:
            overrides["delta_ratio"] = self.delta_ratio
        model, tokenizer = open_model(self.model, name, self.device, getattr(torch, self.dtype), **overrides)
        rows, length = min(self.batch_size or 1, self.trials), max(self.lengths)
        check_reads(model, length)
        require_room(model, rows, length, min(self.slice_length, length))
        # A row's ids are held whole: as text, with its needle, and in the batch.
        require_memory(24 * rows * length, f"the ids of {rows:,} rows of {length:,} tokens", "lower --lengths")
        return model, tokenizer


@dataclass(kw_only=True)
class TrialSettings(Trials, DataSettings):
    """For trials that are hidden in text."""

    def open_model(self, name: str | None = None) -> tuple[LanguageModel, Tokenizer]:
        return super().open_model(name or self.tokenizer)


def batches(items: Iterable[T], length: int, batch_size: int | None) -> Iterator[list[T]]:
    """Rows of `length` tokens, a few at a time, so that long ones are never all in memory."""
    rest = iter(items)
    while batch := list(itertools.islice(rest, batch_size or max(1, BATCH_TOKENS // length))):
        yield batch


def write_results(file: Path, settings: Trials, details: Mapping[str, Any], cells: Sequence[Any]) -> None:
    record = {"format_version": FORMAT_VERSION, "model": settings.model, "seed": settings.seed, **details}
    record |= {"dtype": settings.dtype}
    record |= {"flash_inference": settings.flash_inference, "cells": [cell.to_json() for cell in cells]}
    write_json(file, record)


def print_row(label: str, entries: Iterable[str], width: int) -> None:
    print(printable(f"{label:>11}" + "".join(f"{entry:>{width}}" for entry in entries)), flush=True)


def percent(hits: int, trials: int) -> tuple[float, float]:
    """The share of hits and its standard error."""
    return 100 * hits / trials, 100 * math.sqrt(hits * (trials - hits) / trials**3)
