"""A chat template: rendering with it, and giving it messages in the form that it can show."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from .conversation import Message, joined

Span = tuple[int, int]

# A small conversation, from whose rendering a template's habits are read. Its words are numbers, which no template
# spells and no change of case alters.
QUESTION: Message = {"role": "user", "content": "7305181"}
ANSWER: Message = {"role": "assistant", "content": "7305182"}
ARGUMENT = "7305183"
_FUNCTION = {"name": "probe", "arguments": {"key": ARGUMENT}}
CALL: Message = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": _FUNCTION}]}
_SYSTEM: Message = {"role": "system", "content": "7305184"}
_RESULT: Message = {"role": "tool", "content": "7305187"}
_PARTS = ("7305185", "7305186")
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "A probe.", "parameters": _SCHEMA}}]


class Template:
    def __init__(self, source: str, variables: Mapping[str, str], with_tools: bool, with_system: bool) -> None:
        """`variables` are the tokenizer's named tokens. The flags say what the conversations that it gets open with."""
        self.source, self._variables, self._with_system = source, variables, with_system
        self._sample_tools = _TOOLS if with_tools else None
        self._marks_answers = bool(re.search(r"\{%-?\s*generation\s*-?%\}", source))
        self._content_forms = functools.cache(self._find_content_forms)

    def render(self, messages: Sequence[Message], tools: Any, prompt: bool = False) -> str:
        """With `prompt`, the text ends where the assistant's next turn would begin."""
        return self._render(messages, tools, add_generation_prompt=prompt)[0]

    def render_marked(self, messages: Sequence[Message], tools: Any) -> tuple[str, list[Span]]:
        """The text, and the parts of it that the template puts between {% generation %} tags."""
        return self._render(messages, tools, return_assistant_tokens_mask=self._marks_answers)

    def render_excerpt(self, messages: Sequence[Message], tools: Any = None, prompt: bool = False) -> str:
        """`render` for a few turns out of their context. Samples stand in for the system turn and the tools."""
        tools = tools or self._sample_tools
        if not self._with_system or any(message["role"] == "system" for message in messages[:1]):
            return self.render(messages, tools, prompt)
        try:
            return self.render([_SYSTEM, *messages], tools, prompt)
        except ValueError as error:
            with contextlib.suppress(ValueError):  # the template may take content in parts only
                return self.render([_SYSTEM | {"content": _as_parts(_SYSTEM["content"])}, *messages], tools, prompt)
            raise error from None

    def fit(self, messages: Sequence[Message]) -> list[Message]:
        """Messages of the normal form, with their content and tool calls as this template takes them."""
        fitted = [self._fit_content(message) for message in messages]
        return _with_calls(fitted, *self._call_form) if any("tool_calls" in own for own in messages) else fitted

    def _fit_content(self, message: Message) -> Message:
        role, content = message["role"], message["content"]
        takes_parts, needs_part = self._content_forms(role if role in ("system", "assistant", "tool") else "user")
        if takes_parts and isinstance(content, list):
            return message
        return message | {"content": _as_parts(joined(content)) if needs_part else joined(content)}

    def _find_content_forms(self, role: str) -> tuple[bool, bool]:
        """Whether the template shows this role's content when it is in several parts, and only when it is in parts."""

        def shown(content: Any) -> str:
            own = {"role": role, "content": content}
            if role == "user":
                return self._try([own])
            if role == "tool":
                return self._try(_with_calls([*self.fit([QUESTION]), self._fit_content(CALL), own], *self._call_form))
            return self._try([own, *self.fit([QUESTION])] if role == "system" else [*self.fit([QUESTION]), own])

        between = re.search("(.*)".join(_PARTS), shown(_as_parts(*_PARTS)), re.DOTALL)
        # A template that knows nothing of parts prints the list, keys and all.
        takes_parts = between is not None and not re.search(r"""(?i)["']text\\?["']""", between[1])
        return takes_parts, _PARTS[0] not in shown(_PARTS[0]) and _PARTS[0] in shown(_as_parts(_PARTS[0]))

    @functools.cached_property
    def _call_form(self) -> tuple[bool, bool, bool]:
        """What the template needs of a call: arguments in a JSON string, an id, and None in place of empty content."""
        asked = [*self.fit([QUESTION]), self._fit_content(CALL)]
        both = (False, True)
        for turns, as_null, with_ids, as_strings in itertools.product(([*asked, _RESULT], asked), both, both, both):
            text = self._try(_with_calls(turns, as_strings, with_ids, as_null))
            if ARGUMENT in text and repr(_FUNCTION["arguments"]) not in text:
                return as_strings, with_ids, as_null
        return False, False, False

    def _try(self, messages: Sequence[Message]) -> str:
        try:
            return self.render_excerpt(messages)
        except ValueError:
            return ""

    def _render(self, messages: Sequence[Message], tools: Any, **options: Any) -> tuple[str, list[Span]]:
        from transformers.utils.chat_template_utils import render_jinja_template

        options |= self._variables
        try:
            [text], spans = render_jinja_template([list(messages)], tools, chat_template=self.source, **options)
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the chat template failed: {' '.join(str(error).split())}") from None
        return text, list(spans[0]) if spans else []


def _as_parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _with_calls(messages: Sequence[Message], as_strings: bool, with_ids: bool, as_null: bool) -> list[Message]:
    """A call without an id gets nine characters, as Mistral's templates demand. Results answer calls in order."""
    fitted: list[Message] = []
    unanswered: list[dict[str, Any]] = []
    ids = (f"call{number:05d}" for number in itertools.count(1))
    for message in messages:
        if "tool_calls" in message:
            calls = [{"id": next(ids), **call} if with_ids else dict(call) for call in message["tool_calls"]]
            for call in calls if as_strings else ():
                arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
                call["function"] = call["function"] | {"arguments": arguments}
            message, unanswered = message | {"tool_calls": calls}, calls[::-1]
            if as_null and not message["content"]:
                message["content"] = None
        elif with_ids and message["role"] == "tool" and unanswered:
            call = unanswered.pop()
            message = {"tool_call_id": call["id"], "name": call["function"]["name"], **message}
        fitted.append(message)
    return fitted
