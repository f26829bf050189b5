"""From --model, --from-scratch, --set and --lora-rank to the model that a run starts with, for every script."""

import dataclasses
import sys
from pathlib import Path
from typing import Any

from ...models.base import LanguageModel
from ...models.loading import ModelPlan, Source, families, find_source
from ...models.lora import AdaptedPlan, Adapter, find_targets
from ...utils.cli import read_value
from ...utils.errors import UserError
from ...utils.text import printable
from ...utils.tokenizer import ByteTokenizer, load_tokenizer
from .run_folder import read_record
from .settings import ModelSettings, TrainSettings


def plan_start(s: ModelSettings, source: Source | None = None, **changes: Any) -> ModelPlan:
    """`source` stands in for --model. A preset follows the tokenizer; then come a script's `changes`, then --set."""
    source = source or find_start(s)
    config = dataclasses.asdict(source.config)
    if source.folder is None and s.tokenizer is not None and "vocab_size" in config:
        try:
            changes = _vocabulary(s, config) | changes
        except UserError as error:
            if not s.dry_run:  # which must work without the network
                raise
            print(printable(f"warning: the preset's own vocabulary is assumed: {error}"), file=sys.stderr)
    for change in s.set:
        path, equals, text = change.partition("=")
        if not path or not equals:
            raise UserError(f"--set takes KEY=VALUE, not {change!r}")
        key, *inner = path.split(".")
        key = key.replace("-", "_")
        changes[key] = _put(changes.get(key, config.get(key)), inner, read_value(text))
    return source.plan(changes)


def with_adapters(plan: ModelPlan, s: TrainSettings) -> ModelPlan:
    """A script that has frozen a part of its model has seen to the adapters too."""
    return (
        plan
        if s.lora_rank is None or isinstance(plan, AdaptedPlan)
        else AdaptedPlan(plan, chosen_adapters(plan.model, s))
    )


def chosen_adapters(model: LanguageModel, s: TrainSettings) -> dict[str, Adapter]:
    assert s.lora_rank is not None
    endings = [ending for word in s.lora_targets for ending in word.split(",") if ending]
    return dict.fromkeys(
        find_targets(model, endings), Adapter(s.lora_rank, (s.lora_alpha or s.lora_rank) / s.lora_rank)
    )


def find_start(s: ModelSettings, weights: bool = True) -> Source:
    if s.model is None:
        raise UserError("name a model with --model")
    published = s.model.removeprefix("state-spaces/").removesuffix("-slimpj")
    if s.dry_run and not Path(s.model).exists() and any(published in family.presets for family in families().values()):
        return find_source(published)  # the same shapes, without the network
    return find_source(s.model, weights and not (s.from_scratch or s.dry_run or s.model.lower().endswith(".json")))


def default_tokenizer(s: ModelSettings) -> str | None:
    """For a model that brings none: bytes, if it has as many ids."""
    if s.model is None or s.tokenizer is not None:
        return s.tokenizer
    source = find_start(s, weights=False)
    brings_one = source.folder and source.folder.tokenizer_files
    return "bytes" if not brings_one and getattr(source.config, "vocab_size", 0) == ByteTokenizer().vocab_size else None


def require_causal(model: LanguageModel, length: int, cause: str = "--seq-length") -> None:
    """Refuse a model that cannot predict each next token of rows of `length`."""
    if not model.causal:
        raise UserError(f"this script needs a causal model, and a {model.family} model is not one; see `longzoo train`")
    if length > (model.max_length or length):
        raise UserError(f"{cause} needs {length:,} positions, but this model's position table has {model.max_length:,}")


def _vocabulary(s: ModelSettings, config: dict[str, Any]) -> dict[str, Any]:
    tokenizer = load_tokenizer(str(s.tokenizer))
    values = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
    if not tokenizer.vocab_size <= config["vocab_size"] < 1.001 * tokenizer.vocab_size:  # more than padding differs
        # The preset's pad id would be an ordinary token, whose embedding might not learn.
        values |= {"vocab_size": tokenizer.vocab_size, "pad_token_id": None}
    if s.output_dir and (record := read_record(s.folder)):  # an earlier release may have chosen otherwise
        values = {key: record["model"].get(key, config.get(key)) for key in ("vocab_size", "pad_token_id", *values)}
    return {key: value for key, value in values.items() if key in config}


def _put(old: Any, path: list[str], value: Any) -> Any:
    if not path:
        return [value] if isinstance(old, tuple | list) and not isinstance(value, tuple | list | None) else value
    inner = old if isinstance(old, dict) else {}
    return inner | {path[0]: _put(inner.get(path[0]), path[1:], value)}
