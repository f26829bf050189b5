"""What the scripts that use a trained model share."""

import os
from pathlib import Path
from typing import Any

import torch

from ..models.base import LanguageModel
from ..models.loading import ModelPlan, plan_model
from .errors import UserError
from .tokenizer import Tokenizer, choose_tokenizer, own_tokenizer


def plan_trained(source: str, tokenizer: str | None = None, **overrides: Any) -> tuple[ModelPlan, Tokenizer]:
    """Check a model and its tokenizer against each other without loading the weights."""
    plan = plan_model(source, **overrides)
    if not plan.pretrained:
        raise UserError(f"{source} is a preset, which has no trained weights; give a model folder or a hub id")
    return plan, fitting_tokenizer(tokenizer, plan.model)


def open_model(
    source: str, tokenizer: str | None = None, device: str | None = None, **overrides: Any
) -> tuple[LanguageModel, Tokenizer]:
    """A trained model in float32 on `device`, by default a GPU if there is one, and a tokenizer that fits it."""
    place = choose_device(device)
    plan, chosen = plan_trained(source, tokenizer, **overrides)
    return plan.build().to(place), chosen


def fitting_tokenizer(name: str | None, model: LanguageModel) -> Tokenizer:
    """`choose_tokenizer`, which also refuses one that is much too small to be the model's."""
    tokenizer = choose_tokenizer(name, model)
    if own_tokenizer(model) is None and tokenizer.vocab_size < 0.9 * model.vocab_size - 256:  # not mere padding
        raise UserError(
            f"the tokenizer {tokenizer.name} has {tokenizer.vocab_size} ids, far fewer than the model's "
            f"{model.vocab_size}, so it is not that model's; name the right one with --tokenizer"
        )
    return tokenizer


def choose_device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0][:100]
        raise UserError(f"--device {name} is not usable here ({reason}); try cpu or cuda") from error
    return torch.device(name)


def start_id(tokenizer: Tokenizer) -> int | None:
    """What comes before a document: the start token or else, as between packed documents, the end token."""
    return tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id


def banned_ids(tokenizer: Tokenizer, model: LanguageModel) -> set[int]:
    """Padding, ids that the tokenizer lacks and, for bytes, every special id but the end token."""
    special = range(256, tokenizer.vocab_size) if tokenizer.is_bytes else ()
    banned = {*special, *range(tokenizer.vocab_size, model.vocab_size), tokenizer.pad_id}
    return {token for token in banned if token is not None and token != tokenizer.eos_id}


def prepare_output(file: Path | None) -> None:
    """Find out before the work, not after it, that its result could not be written."""
    if file is None:
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.is_dir() or not os.access(file.parent, os.W_OK):
        raise UserError(f"cannot write the file {file}: it is a folder, or its folder is read-only")
