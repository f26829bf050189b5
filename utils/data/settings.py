"""The flags that say where data comes from and how it is read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..flags import COMMON, setting

DataFormat = Literal["auto", "text", "raw", "jsonl", "csv", "parquet", "arrow", "uint16", "uint32"]
DATA = "Data"  # the section of --help


@dataclass(kw_only=True)
class DataSettings:
    """A resumed run compares the tokens that these give, so each may change as long as the tokens stay the same."""

    data: tuple[str, ...] = setting((), COMMON, may_change=True)
    """Files, folders, globs, token stores or Hugging Face datasets, as in allenai/c4,subset=en,tokens=1e8.
    Default: Python's standard library."""
    valid_data: tuple[str, ...] = setting((), DATA, may_change=True)
    """Validation sources. Default: the dataset's validation split, or else a held-out part of --data."""
    data_format: DataFormat = setting("auto", DATA, may_change=True)
    """How to read files. auto goes by name; raw takes bytes as they are; uint16 and uint32 are bare token ids."""
    tokenizer: str | None = setting(None, DATA, may_change=True)
    """bytes, a folder or a hub id. Default: the model's own."""
    text_field: str | None = setting(None, DATA, may_change=True)
    """The field or column that holds text or ids. Default: token_ids, input_ids, text, messages, prompt with
    completion, instruction with output, or a table's one text column."""
    chat_template: str | None = setting(None, DATA, may_change=True)
    """For rows of messages: chatml, or a file that holds a Jinja template. Default: the tokenizer's own."""
    loss_masks: bool = setting(True, DATA, may_change=True, compared=True)
    """Leave prompts, users' turns and whatever the data marks as not to be learned out of the loss.
    --no-loss-masks scores every token."""
    data_config: str | None = setting(None, DATA, may_change=True)
    """The subset of Hugging Face datasets that name none."""
    data_split: str | None = setting(None, DATA, may_change=True)
    """The split of a Hugging Face dataset. Default: train, or the only one."""
    valid_split: str | None = setting(None, DATA, may_change=True)
    """The split to validate on. Default: validation, if there is one."""
    holdout: float = setting(0.01, DATA, may_change=True)
    """Without validation data, this share of each source of --data is held out."""
    holdout_max_tokens: int = setting(4_000_000, DATA, may_change=True)
    """The held-out part is at most this long."""
    split_rule: Literal["each-source", "end", "end-with-repeats"] = setting("each-source", hidden=True, may_change=True)
    """How held-out data is kept apart. A stored run keeps the rule that it was started with."""
    num_proc: int | None = setting(None, DATA, at_least=1, may_change=True)
    """Processes that convert data. Default: one per core, at most 16."""
    cache_dir: Path | None = setting(None, DATA, may_change=True)
    """Where converted data is kept. Default: $LONGZOO_CACHE, or longzoo in $XDG_CACHE_HOME or ~/.cache."""
    overwrite_cache: bool = setting(False, DATA, may_change=True, kept_by="none")
    """Convert the data again although it is cached."""

    @property
    def named_files(self) -> list[Path]:
        return [Path(name).expanduser() for name in (*self.data, *self.valid_data)]
