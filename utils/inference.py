"""What the scripts that use a trained model share."""

from collections.abc import Mapping
from typing import Any, Literal

import torch

from ..models.base import LanguageModel
from ..models.formats.tokenizer_files import with_templates
from ..models.loading import plan_loading
from ..models.plan import ModelPlan
from .data import Corpus
from .data.chat import Chat, choose_templates
from .errors import UserError
from .flags import flag
from .tokenizer import START_KEY, ByteTokenizer, Tokenizer, choose_tokenizer, own_tokenizer

Dtype = Literal["float32", "bfloat16", "int8"]
SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def plan_trained(
    source: str,
    tokenizer: str | None = None,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
    **overrides: Any,
) -> tuple[ModelPlan, Tokenizer]:
    """Check a model and its tokenizer against each other without loading the weights."""
    plan = plan_loading(source, overrides, dtype, device)
    if not plan.pretrained:
        raise UserError(f"{source} is a preset, which has no trained weights; give a model folder or a hub id")
    return plan, fitting_tokenizer(tokenizer, plan.model)


def open_model(
    source: str,
    tokenizer: str | None = None,
    device: str | None = None,
    dtype: torch.dtype | None = None,
    **overrides: Any,
) -> tuple[LanguageModel, Tokenizer]:
    """A trained model on `device`, by default a GPU if there is one, and a tokenizer that fits it."""
    place = device_for(dtype, device)
    plan, chosen = plan_trained(source, tokenizer, place, dtype, **overrides)
    return plan.load(dtype, place), chosen


def fitting_tokenizer(name: str | None, model: LanguageModel) -> Tokenizer:
    """`choose_tokenizer`, which also refuses one that is much too small to be the model's."""
    tokenizer = choose_tokenizer(name, model)
    if own_tokenizer(model) is None and tokenizer.vocab_size < 0.9 * model.vocab_size - 256:  # more than padding
        raise UserError(
            f"the tokenizer {tokenizer.name} has {tokenizer.vocab_size} ids, far fewer than the model's "
            f"{model.vocab_size}, so it is not that model's; name the right one with --tokenizer"
        )
    return tokenizer


def text_tokenizer(
    model: LanguageModel, tokenizer: Tokenizer | str | None = None, needs_text: bool = True
) -> Tokenizer:
    """The given tokenizer, else the model's own. A model that has none reads bytes if it has 256 or 257 ids."""
    if isinstance(tokenizer, Tokenizer):
        return tokenizer.for_model(model)
    reads_bytes = not own_tokenizer(model) and getattr(model.config, "vocab_size", model.vocab_size) in (256, 257)
    if tokenizer is None and reads_bytes:
        return ByteTokenizer(256 if model.vocab_size > 256 else None).for_model(model)
    found = fitting_tokenizer(tokenizer, model)
    if needs_text and not found.reads_text:
        raise UserError('the model comes without a tokenizer; name one with tokenizer= ("bytes", a folder or a hub id)')
    return found


def device_for(dtype: torch.dtype | None, name: str | None) -> torch.device:
    """`choose_device` for a model of this type. Only a CPU runs int8, so that is then the default."""
    return choose_device(name or ("cpu" if dtype == torch.int8 else None))


def choose_device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if name.partition(":")[0] not in ("cpu", "cuda"):  # Apple's mps, for one, lacks the float64 that we need
        raise UserError(f"--device {name} is not supported; use cpu or cuda")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0][:100]
        raise UserError(f"--device {name} is not usable here ({reason}); try cpu or cuda") from error
    return torch.device(name)


def name_special_tokens(model: LanguageModel, tokenizer: Tokenizer, learnt_from: Corpus | None = None) -> None:
    """Have the files that `model` saves name the tokenizer's special tokens, and every end token that it had.

    For a model that starts from random weights, `learnt_from` is its training data. The token that precedes a document
    in that data is recorded, so that prompts can start with the same one.
    """
    if model.byte_ids is not None:  # its config decides the tokenizer's ids
        return
    tokenizer = tokenizer.for_model(model)
    ends, pad = tokenizer.end_ids, tokenizer.pad_id
    ids: dict[str, Any] = {"eos_token_id": ends if len(ends) > 1 else next(iter(ends), None)}
    if tokenizer.reads_text:
        if pad in (tokenizer.bos_id, *ends) and pad != getattr(model.config, "pad_token_id", None):
            pad = None  # a Llama's padding embedding gets no gradient, and these tokens need one
        model.special_ids = ids = ids | {"bos_token_id": tokenizer.bos_id, "pad_token_id": pad}
    if learnt_from is not None and tokenizer.bos_id not in (None, tokenizer.eos_id) and tokenizer.eos_id is not None:
        seen = learnt_from.read(0, min(len(learnt_from), 2**20))[0]
        starts, stops = (int((seen == token).sum()) for token in (tokenizer.bos_id, tokenizer.eos_id))
        has_starts = not learnt_from.is_text and 2 * starts >= stops  # text gets end tokens only
        ids = ids | {START_KEY: tokenizer.bos_id if has_starts else tokenizer.eos_id}
    if model.generation_config or START_KEY in ids or {*ends} - {tokenizer.eos_id}:
        model.generation_config = model.generation_config | ids


def keep_chat_template(model: LanguageModel, tokenizer: Tokenizer, name: str | None, data: Corpus | None) -> None:
    """Have `model` save the templates that it is trained with and, unless its `data` is plain text, end its turns."""
    if not (templates := choose_templates(name, tokenizer)) or not tokenizer.reads_text:
        return
    model.tokenizer_files = with_templates(model.tokenizer_files, templates)
    if not name and (data is None or data.is_text):
        return
    try:
        ids, texts = Chat(templates, tokenizer).turn_ends()
    except ValueError as error:
        if name:
            raise UserError(f"--chat-template {name}: {error}") from None
        return  # no conversation was read with this template, or it would have been refused
    if ids:
        model.generation_config = model.generation_config | {"eos_token_id": [*tokenizer.end_ids, *ids]}
    if texts:
        stops = list(dict.fromkeys([*stop_strings(model), *texts]))
        ends = {"eos_token_id": tokenizer.end_ids} if tokenizer.end_ids else {}  # transformers reads them only here
        model.generation_config = ends | model.generation_config | {"stop_strings": stops}


def stop_strings(model: LanguageModel) -> list[str]:
    """The texts at which the model's generation config ends a continuation."""
    stops = model.generation_config.get("stop_strings") or []
    return [stops] if isinstance(stops, str) else list(stops)


def sampling_options(model: LanguageModel, given: Mapping[str, Any]) -> dict[str, Any]:
    """The `given` options of `models.generation.stream`, and the model's own sampling settings for the others."""
    config = model.generation_config
    own = {name: config[name] for name in SAMPLING if config.get(name) is not None}
    for name, value in own.items():
        if type(value) not in ((int,) if name == "top_k" else (int, float)):
            raise UserError(f"{name} is {value!r} in the model's generation_config.json; make it a number")
    if own.get("top_k", 1) < 1:  # in other programs that means no top-k
        del own["top_k"]
    if config.get("do_sample") is False and not any(given.get(name) for name in ("top_k", "top_p", "min_p")):
        own["temperature"] = 0.0
    return own | dict(given)


def banned_ids(tokenizer: Tokenizer, model: LanguageModel) -> set[int]:
    """Padding, ids that the tokenizer lacks and, for bytes, every special id. An end token is never among them."""
    special = range(256, tokenizer.vocab_size) if tokenizer.is_bytes else ()
    banned = {*special, *range(tokenizer.vocab_size, model.vocab_size), tokenizer.pad_id} - {*tokenizer.end_ids}
    return {token for token in banned if token is not None}


def require_extension(settings: Any, field: str, *extensions: str) -> None:
    """Refuse a file whose name promises another format than it would hold."""
    if (file := getattr(settings, field)) and file.suffix.lower() not in ("", *extensions):
        raise UserError(f"{flag(field)} cannot be a {file.suffix} file; end its name in {' or '.join(extensions)}")
