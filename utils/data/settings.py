"""The flags that say where data comes from and how it is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

DataFormat = Literal["auto", "text", "raw", "jsonl", "csv", "parquet", "arrow", "uint16", "uint32"]


@dataclass(kw_only=True)
class DataSettings:
    data: tuple[str, ...] = ()
    """Files, folders, globs, token stores or Hugging Face datasets, as in allenai/c4,subset=en,tokens=1e8.
    Default: Python's standard library."""
    valid_data: tuple[str, ...] = ()
    """Validation sources. Default: the dataset's validation split, or else a held-out part of --data."""
    data_format: DataFormat = "auto"
    """How to read files. auto goes by name; raw takes bytes as they are; uint16 and uint32 are bare token ids."""
    tokenizer: str | None = None
    """bytes, a folder or a hub id. Default: the model's own."""
    text_field: str | None = None
    """The field or column that holds text or ids. Default: token_ids, input_ids, text, messages, prompt with
    completion, instruction with output, or a table's one text column."""
    chat_template: str | None = None
    """For rows of messages: chatml, or a file that holds a Jinja template. Default: the tokenizer's own."""
    loss_masks: bool = True
    """Leave prompts, users' turns and whatever the data marks as not to be learned out of the loss.
    --no-loss-masks scores every token."""
    data_config: str | None = None
    """The subset of Hugging Face datasets that name none."""
    data_split: str | None = None
    """The split of a Hugging Face dataset. Default: train, or the only one."""
    valid_split: str | None = None
    """The split to validate on. Default: validation, if there is one."""
    holdout: float = 0.01
    """Without validation data, this share of --data is held out from its end."""
    holdout_max_tokens: int = 4_000_000
    """The held-out part is at most this long."""
    keep_repeats: bool = False
    """Train on every source as listed, even one that is also held out."""
    split_rule: Literal["each-source", "end", "end-with-repeats"] = "each-source"
    """How held-out data is kept apart. A stored run keeps the rule that it was started with."""
    num_proc: int | None = None
    """Processes that convert data. Default: one per core, at most 16."""
    cache_dir: Path | None = None
    """Where converted data is kept. Default: $LONGZOO_CACHE, or longzoo in $XDG_CACHE_HOME or ~/.cache."""
    overwrite_cache: bool = False
    """Convert the data again although it is cached."""

    sections: ClassVar[Mapping[str, str]] = {"Data": " ".join(__annotations__)}  # of --help

    @property
    def named_files(self) -> list[Path]:
        return [Path(name).expanduser() for name in (*self.data, *self.valid_data)]
