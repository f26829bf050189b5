"""Conversations as text, through a tokenizer's chat templates."""

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path

from ..errors import UserError
from ..tokenizer import Tokenizer
from .answers import MARK, Layout, find_answers
from .conversation import Conversation
from .template import Span, Template
from .text import read_text

CHATML = (
    "{% if tools %}<|im_start|>system\n<tools>\n"
    "{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}</tools><|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>\n{{ message.reasoning_content }}\n</think>\n{% endif %}"
    "{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ '\\n' if message.content or not loop.first }}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def choose_templates(name: str | None, tokenizer: Tokenizer | None) -> Mapping[str, str]:
    """What --chat-template names, else the tokenizer's own, by name."""
    if name is None:
        return tokenizer.chat_templates if tokenizer else {}
    if name != "chatml" and not Path(name).expanduser().is_file():
        raise UserError(f"--chat-template must be chatml or a file that holds a Jinja template, not {name}")
    return {"default": CHATML if name == "chatml" else "".join(read_text(Path(name).expanduser()))}


class Chat:
    """Its methods raise ValueError for a conversation that the template cannot show."""

    def __init__(self, templates: Mapping[str, str], tokenizer: Tokenizer) -> None:
        self.templates, self._tokenizer = templates, tokenizer
        self._template, self._layout = functools.cache(self._choose), functools.cache(self._lay_out)

    def read(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The text, and in it the assistant's turns that are learned: without the header, with the end mark."""
        return find_answers(self._layout(*_opening(conversation)), conversation)

    def prompt(self, conversation: Conversation, with_header: bool = True) -> str:
        """The text that the assistant's next turn follows, with or without the header that opens that turn."""
        template = self._template(*_opening(conversation))
        return template.render(template.fit(conversation.messages), conversation.tools, prompt=with_header)

    def turn_ends(self) -> tuple[list[int], list[str]]:
        """What ends the assistant's turn: the ids of the marks that are one token, and the text of the others."""
        tokenizer, ids, texts = self._tokenizer, list[int](), list[str]()
        special = {*tokenizer.special_tokens.values()} - {tokenizer.unk_id}
        for name in sorted({"default", "tool_use"} & self.templates.keys()):
            answer, *calls = (closing.strip() for closing in self._closings(name == "tool_use"))
            for closing in (answer, *calls):
                tokens, marks = tokenizer.encode(closing), MARK.findall(closing)
                mark = marks[-1] if marks and closing.endswith(marks[-1]) else ""
                if not tokens or {*tokens} & {*tokenizer.end_ids}:
                    continue
                if tokens[-1] in special or (mark and tokenizer.to_bytes(tokens[-1:]) == mark.encode()):
                    ids.append(tokens[-1])
                elif len(answer) > 2 and (mark or closing == answer):  # a full stop is no end mark
                    texts.append(mark or closing)
        return list(dict.fromkeys(ids)), list(dict.fromkeys(texts))

    def _closings(self, with_tools: bool) -> list[str]:
        with contextlib.suppress(ValueError):  # the template may need a system turn
            return self._layout(with_tools, False).closings
        return self._layout(with_tools, True).closings

    def _choose(self, with_tools: bool, with_system: bool) -> Template:
        """As transformers chooses."""
        name = "tool_use" if with_tools and "tool_use" in self.templates else "default"
        if name not in self.templates:
            names = ", ".join(sorted(self.templates))
            raise ValueError(f"none of the tokenizer's chat templates ({names}) is the default; give --chat-template")
        return Template(self.templates[name], self._tokenizer.named_tokens, with_tools, with_system)

    def _lay_out(self, with_tools: bool, with_system: bool) -> Layout:
        return Layout(self._template(with_tools, with_system), self._tokenizer.special_tokens)


def _opening(conversation: Conversation) -> tuple[bool, bool]:
    """Whether it lists tools, and whether it starts with a system turn."""
    return bool(conversation.tools), any(message["role"] == "system" for message in conversation.messages[:1])
