"""`longzoo.generate`: `models.generation` for text as well as ids."""

from collections.abc import Mapping, Sequence
from typing import Any, overload

from ..models import generation
from ..models.base import LanguageModel
from ..models.generation import Prompts
from .data.chat import Chat, as_messages
from .errors import UserError
from .inference import banned_ids, text_tokenizer
from .tokenizer import Tokenizer

Conversation = Sequence[Mapping[str, Any]]


@overload
def generate(model: LanguageModel, prompts: str | Conversation, max_new_tokens: int = ..., **options: Any) -> str: ...
@overload
def generate(
    model: LanguageModel, prompts: Sequence[str | Conversation], max_new_tokens: int = ..., **options: Any
) -> list[str]: ...
@overload
def generate(model: LanguageModel, prompts: Prompts, max_new_tokens: int = ..., **options: Any) -> list[list[int]]: ...
def generate(
    model: LanguageModel,
    prompts: Any,
    max_new_tokens: int = 128,
    *,
    tokenizer: Tokenizer | str | None = None,
    **options: Any,
) -> Any:
    """What follows each prompt: ids after ids, and text after a string or a list of chat messages.

    One text gives one string. Text ends at the model's end token unless `eos_id` says otherwise. The options are
    those of `models.generation.stream`.
    """
    if _is_text(prompts):
        return generate(model, [prompts], max_new_tokens, tokenizer=tokenizer, **options)[0]
    texts = [_is_text(prompt) for prompt in prompts] if isinstance(prompts, Sequence) else []
    if not any(texts):
        return generation.generate(model, prompts, max_new_tokens, **options)
    if not all(texts):
        raise UserError("prompts must be all text or all token ids")
    own = text_tokenizer(model, tokenizer)
    rows = [encode_prompt(prompt, own, model, continues=options.get("state") is not None) for prompt in prompts]
    defaults: Any = {"eos_id": own.end_ids, "banned_ids": banned_ids(own, model)}
    new = generation.generate(model, rows, max_new_tokens, **(defaults | options))
    return [own.to_bytes(ids).decode(errors="replace") for ids in new]  # `decode` would drop a first space


def encode_prompt(
    prompt: str | Conversation, tokenizer: Tokenizer, model: LanguageModel, continues: bool = False
) -> list[int]:
    """With the start token that the model expects, unless the prompt `continues` a state."""
    if not isinstance(prompt, str):
        if tokenizer.chat_template is None:
            raise UserError("this model's tokenizer has no chat template, so give the prompt as a string")
        return tokenizer.encode(Chat(tokenizer.chat_template, tokenizer).prompt(as_messages(list(prompt))))
    ids = tokenizer.encode(prompt)
    if continues or not model.causal:
        return ids
    needs_one = not model.predicts_first and tokenizer.start_id is not None
    return tokenizer.prompt_start + ids or [tokenizer.start_id or 0] * needs_one


def _is_text(prompt: Any) -> bool:
    return isinstance(prompt, str) or (
        isinstance(prompt, list | tuple) and any(isinstance(m, Mapping) for m in prompt[:1])
    )
