"""From --model, --from-scratch, --set, --lora-rank and --freeze to the model that a run starts with."""

import dataclasses
import sys
from pathlib import Path
from typing import Any

from ...models.base import LanguageModel
from ...models.loading import Source, families, find_source
from ...models.lora import AdaptedPlan, Adapter, find_targets
from ...models.plan import ModelPlan
from ...utils.config_file import MAX_DEPTH, read_value
from ...utils.errors import UserError
from ...utils.text import printable
from ...utils.tokenizer import ByteTokenizer, load_tokenizer
from ..config.settings import ModelSettings, TrainSettings
from .model_object import require_same_structure


def plan_start(s: ModelSettings, source: Source | None = None, **changes: Any) -> ModelPlan:
    """`source` stands in for --model. A preset follows the tokenizer; then come a script's `changes`, then --set."""
    source = source or find_start(s)
    config = dataclasses.asdict(source.config)
    if s.stored_config is not None:
        changes = {key: value for key, value in s.stored_config.items() if key in config} | changes
    elif source.folder is None and s.tokenizer is not None and "vocab_size" in config:
        try:
            changes = _vocabulary(s, config) | changes
        except UserError as error:
            if not s.dry_run:  # which must work without the network
                raise
            print(printable(f"warning: the preset's own vocabulary is assumed: {error}"), file=sys.stderr)
    for change in s.set:
        path, equals, text = change.partition("=")
        key, *inner = path.split(".")
        if not path or not equals or len(inner) > MAX_DEPTH:
            raise UserError(f"--set takes KEY=VALUE, with at most {MAX_DEPTH} dots in the key, not {change!r:.80}")
        key = key.replace("-", "_")
        changes[key] = _put(changes.get(key, config.get(key)), inner, read_value(text))
    return source.plan(changes)


def prepare_plan(plan: ModelPlan, s: TrainSettings) -> ModelPlan:
    """A script's plan with --lora-rank and --freeze applied."""
    require_same_structure(plan.model, plan.construct())
    if s.lora_rank is not None and not isinstance(plan, AdaptedPlan):  # else the script has seen to the adapters
        whole, adapters = plan.untrained(), chosen_adapters(plan.model, s)
        plan = AdaptedPlan(plan, {name: own for name, own in adapters.items() if f"{name}.weight" not in whole}, whole)
    for part in (part for word in s.freeze for part in word.split(",") if part):
        _freeze(plan.model, part)
    if not any(parameter.requires_grad for parameter in plan.model.parameters()):
        raise UserError("every parameter is frozen, so there is nothing to train; name less in --freeze")
    return plan


def _freeze(model: LanguageModel, part: str) -> None:
    """A name is cut at its dots, so `layers.1` is not a part of `layers.10`. The names in a saved folder count too."""
    named = list(model.named_parameters(remove_duplicate=False))
    found = [x for name, x in named if name == part]  # a whole name means that parameter alone
    found = found or [
        x for name, x in named if any(f".{part}." in f".{own}." for own in (name, model.export_name(name)))
    ]
    if not found:
        known = dict.fromkeys(piece for name, _ in named for piece in name.split(".") if not piece.isdigit())
        raise UserError(
            f"--freeze {part}: no parameter has that in its name. The parts of names are {', '.join(known)}"
        )
    for parameter in found:
        parameter.requires_grad_(False)


def chosen_adapters(model: LanguageModel, s: TrainSettings) -> dict[str, Adapter]:
    assert s.lora_rank is not None
    endings = [ending for word in s.lora_targets for ending in word.split(",") if ending]
    adapter = Adapter(s.lora_rank, (s.lora_alpha or s.lora_rank) / s.lora_rank)
    return dict.fromkeys(find_targets(model, endings), adapter)


def find_start(s: ModelSettings, weights: bool = True) -> Source:
    if s.model is None:
        raise UserError("name a model with --model")
    published = s.model.removeprefix("state-spaces/").removesuffix("-slimpj")
    if s.dry_run and not Path(s.model).exists() and any(published in family.presets for family in families().values()):
        return find_source(published)  # the same shapes, without the network
    return find_source(s.model, weights and not (s.from_scratch or s.dry_run or s.model.lower().endswith(".json")))


def names_trained_model(s: ModelSettings) -> bool:
    """For a dry run, which never opens the weights: whether the real run would start from trained ones."""
    if s.model is None or s.from_scratch or s.model.lower().endswith(".json"):
        return False
    return Path(s.model).expanduser().exists() or not any(s.model in family.presets for family in families().values())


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
    """The changes that fit a preset's config to the tokenizer."""
    tokenizer = load_tokenizer(str(s.tokenizer))
    values = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
    if not tokenizer.vocab_size <= config["vocab_size"] < 1.001 * tokenizer.vocab_size:  # more than padding differs
        # The preset's pad id would be an ordinary token, whose embedding might not learn.
        values |= {"vocab_size": tokenizer.vocab_size, "pad_token_id": None}
    return {key: value for key, value in values.items() if key in config}


def _put(old: Any, path: list[str], value: Any) -> Any:
    """`old` with `value` at a path of keys. A single value where there was a list becomes a list of one."""
    if not path:
        return [value] if isinstance(old, tuple | list) and not isinstance(value, tuple | list | None) else value
    inner = old if isinstance(old, dict) else {}
    return inner | {path[0]: _put(inner.get(path[0]), path[1:], value)}
