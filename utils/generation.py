"""`longzoo.generate`: `models.generation` for text as well as ids."""

import codecs
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

from ..models import generation
from ..models.base import LanguageModel
from ..models.generation import Prompts
from .data.chat import Chat, choose_templates
from .data.conversation import make_conversation
from .errors import UserError
from .inference import banned_ids, sampling_options, stop_strings, text_tokenizer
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
    tools: Sequence[Mapping[str, Any]] | None = None,
    **options: Any,
) -> Any:
    """What follows each prompt: ids after ids, and text after a string or a list of chat messages.

    One text gives one string. Text ends at the model's end token, or at the end of its turn, unless `eos_id` says
    otherwise. The options are those of `models.generation.stream`, with the model's own sampling settings as defaults.
    """
    if _is_text(prompts):
        return generate(model, [prompts], max_new_tokens, tokenizer=tokenizer, tools=tools, **options)[0]
    texts = [_is_text(prompt) for prompt in prompts] if isinstance(prompts, Sequence) else []
    options = sampling_options(model, options)
    if tools and (not all(texts) or any(isinstance(prompt, str) for prompt in prompts)):
        raise UserError("tools are shown by the chat template, so give each prompt as a list of messages")
    if not any(texts):
        return generation.generate(model, prompts, max_new_tokens, **options)
    if not all(texts):
        raise UserError("prompts must be all text or all token ids")
    fitted, continues = text_tokenizer(model, tokenizer), options.get("state") is not None
    rows = [encode_prompt(prompt, fitted, model, continues, tools) for prompt in prompts]
    is_chat = not any(isinstance(prompt, str) for prompt in prompts)
    ends, stops = endings(model, fitted, Chat(fitted.chat_templates, fitted) if is_chat else None)
    replies = [Reply(fitted, () if "eos_id" in options else stops) for _ in rows]
    options = {"eos_id": ends, "banned_ids": banned_ids(fitted, model) - {*ends}} | options
    if options["eos_id"] is None:
        generation.require_room(model, len(rows), max_new_tokens)
    for _ in extend(replies, generation.stream(model, rows, max_new_tokens, **options)):
        pass
    return [reply.text for reply in replies]


def open_chat(model: LanguageModel, tokenizer: Tokenizer, template: str | None) -> Chat:
    """The chat template that --chat-template names, or else the model's own."""
    if not model.causal:
        raise UserError(f"chat needs a model that generates from left to right, and a {model.family} does not")
    if not (templates := choose_templates(template, tokenizer)):
        raise UserError(
            "this model has no chat template; train it on conversations, or give --chat-template chatml or a Jinja file"
        )
    return Chat(templates, tokenizer)


def chat_prompt(chat: Chat, messages: Conversation, with_header: bool = True) -> str:
    """`Chat.prompt` for a command, where a conversation that the template refuses is the user's mistake."""
    try:
        return chat.prompt(make_conversation(list(messages)), with_header)
    except ValueError as error:
        raise UserError(str(error)) from None


def endings(model: LanguageModel, tokenizer: Tokenizer, chat: Chat | None = None) -> tuple[list[int], list[str]]:
    """The ids and the texts that end a continuation. With `chat`, those that end the assistant's turn do too."""
    ids, texts = list[int](), list[str]()
    with contextlib.suppress(ValueError):  # some templates render only prompts, and never show how a turn ends
        ids, texts = chat.turn_ends() if chat else (ids, texts)
    return list(dict.fromkeys(tokenizer.end_ids + ids)), list(dict.fromkeys(stop_strings(model) + texts))


class Reply:
    """A continuation that grows by tokens and ends before any of the texts in `stops`.

    Unlike `Tokenizer.decode`, it keeps the space that a tokenizer puts before the first word, unless it `starts_text`.
    """

    def __init__(self, tokenizer: Tokenizer, stops: Iterable[str] = (), starts_text: bool = False) -> None:
        self.ids: list[int] = []
        self.has_ended, self._starts_text = False, starts_text
        self._tokenizer, self._stops = tokenizer, [stop for stop in stops if stop]
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")  # holds back half a character
        self._final: list[str] = []
        self._pending = ""  # text that is held back, since it may be the beginning of a stop string

    @property
    def text(self) -> str:
        return "".join(self._final)

    def add(self, token: int | None) -> str:
        """Take the next id, or None at the end, and return the new text that can no longer be part of a stop string."""
        if self.has_ended:
            return ""
        new = [] if token is None else [token]
        self.ids += new
        text = self._pending + self._decoder.decode(self._tokenizer.to_bytes(new), final=token is None)
        if self._starts_text and len(self.ids) == 1 and not self._tokenizer.decode(self.ids).startswith(" "):
            text = text.removeprefix(" ")
        starts = [text.index(stop) for stop in self._stops if stop in text]
        self.has_ended = token is None or bool(starts)
        if not self.has_ended:
            starts = [at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops)]
        cut = min(starts, default=len(text))
        self._final.append(text[:cut])
        self._pending = text[cut:]
        return text[:cut]


def extend(replies: Sequence[Reply], columns: Iterable[Sequence[int | None]]) -> Iterator[list[str]]:
    """Give each reply its ids until all have ended. Yields the new text of each, step by step."""
    for column in columns:
        yield [reply.add(token) for reply, token in zip(replies, column, strict=True)]
        if all(reply.has_ended for reply in replies):
            return
    yield [reply.add(None) for reply in replies]


def encode_prompt(
    prompt: str | Conversation, tokenizer: Tokenizer, model: LanguageModel, continues: bool = False, tools: Any = None
) -> list[int]:
    """With the start token that the model expects, unless the prompt `continues` a state."""
    if not isinstance(prompt, str):
        if not tokenizer.chat_templates:
            raise UserError("this model's tokenizer has no chat template, so give the prompt as a string")
        conversation = make_conversation(prompt, tools=tools)
        return tokenizer.encode(Chat(tokenizer.chat_templates, tokenizer).prompt(conversation))
    ids = tokenizer.encode(prompt)
    if continues or not model.causal:
        return ids
    ids = tokenizer.prompt_start + ids
    if not ids and not model.predicts_first and tokenizer.start_id is not None:
        return [tokenizer.start_id]  # the model needs one token to predict from
    return ids


def _is_text(prompt: Any) -> bool:
    return isinstance(prompt, str) or (
        isinstance(prompt, list | tuple) and any(isinstance(m, Mapping) for m in prompt[:1])
    )
