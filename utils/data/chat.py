"""Conversations as text, through a chat template, and which parts of that text the assistant wrote."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..tokenizer import Tokenizer
from .text import read_text

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SHAREGPT = {"human": "user", "gpt": "assistant"}
_PROBE = "Qx7"

Message = dict[str, Any]


def choose_template(name: str | None, tokenizer: Tokenizer | None) -> str | None:
    """What --chat-template names, else the tokenizer's own."""
    if name is None:
        return tokenizer.chat_template if tokenizer else None
    if name != "chatml" and not Path(name).expanduser().is_file():
        raise UserError(f"--chat-template must be chatml or a file that holds a Jinja template, not {name}")
    return CHATML if name == "chatml" else "".join(read_text(Path(name).expanduser()))


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Of the beginning that both have."""
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def as_messages(value: Any) -> list[Message]:
    """Turns with `role` and `content`. ShareGPT's `from` and `value` serve too."""
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise ValueError("a conversation must be a list of objects with role and content")
    turns = [{key: item for key, item in turn.items() if item is not None} for turn in value]  # Arrow fills in nulls
    for number, turn in enumerate(turns, 1):
        if "role" not in turn and isinstance(turn.get("from"), str):
            turn |= {"role": _SHAREGPT.get(turn["from"], turn["from"]), "content": turn.get("value")}
        content = turn.setdefault("content", "" if "tool_calls" in turn else None)
        if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            turn["content"] = "".join(part["text"] for part in content)
        if not isinstance(turn.get("role"), str) or not isinstance(turn["content"], str):
            raise ValueError(f"message {number} needs a role and a content that is text")
    return turns


@dataclass(frozen=True)
class Chat:
    template: str
    tokenizer: Tokenizer

    def read(self, messages: Sequence[Message], first: int = 0, tools: Any = None) -> tuple[str, list[tuple[int, int]]]:
        """The text, and in it the assistant's turns from message `first` on: without the header, with the end mark."""
        text, spans = self._render(messages, tools)
        if self._marks_turns:
            asked = len(self._render(messages[:first], tools)[0]) if first else 0
            return text, [span for span in spans if span[1] > asked]
        for index in (at for at in range(first, len(messages)) if messages[at]["role"] == "assistant"):
            head = self._render(messages[:index], tools, add_generation_prompt=True)[0] if index else ""
            start, content = shared_length(head, text), messages[index]["content"].strip()
            if not index or start < len(head):  # a template may set out the last turns unlike the others
                start = max(start, text.find(content, spans[-1][1] if spans else start))
            if text.startswith(so_far := self._render(messages[: index + 1], tools)[0]):
                spans.append((start, len(so_far)))
            elif self.closing and (end := text.find(self.closing, start)) >= 0:
                spans.append((start, end + len(self.closing)))
            else:
                raise ValueError(
                    "the assistant's turns cannot be found; mark them with {% generation %} in the template"
                )
        return text, spans

    def prompt(self, messages: Sequence[Message]) -> str:
        """The text that the assistant's next turn follows."""
        return self._render(messages, add_generation_prompt=True)[0]

    @functools.cached_property
    def closing(self) -> str:
        """What follows the content of an assistant's last turn."""
        return self._render([{"role": "user", "content": "a"}, {"role": "assistant", "content": _PROBE}])[0].rpartition(
            _PROBE
        )[2]

    @functools.cached_property
    def _marks_turns(self) -> bool:
        return bool(re.search(r"\{%-?\s*generation\s*-?%\}", self.template))

    def _render(self, messages: Sequence[Message], tools: Any = None, **options: Any) -> tuple[str, list[Any]]:
        from transformers.utils.chat_template_utils import render_jinja_template

        options |= {"return_assistant_tokens_mask": self._marks_turns, **self.tokenizer.named_tokens}
        try:
            [text], spans = render_jinja_template([list(messages)], tools, chat_template=self.template, **options)
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the chat template failed: {error}") from None
        return text, list(spans[0]) if spans else []
