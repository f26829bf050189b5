"""One normal form for a conversation, whichever way it was stored.

A message has a `role` and a `content`, which is a string or a list of text parts. An assistant's may also have its
reasoning, and `tool_calls` whose arguments are objects. Every function raises ValueError for what it cannot read.
"""

import ast
import contextlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]

REASONING = ("reasoning_content", "thinking", "reasoning")  # templates differ in which of these they read
_NAMES = {
    "system": "system",
    "developer": "developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt bot chatbot model ai bard bing",
    "function_call": "function_call tool_call",
    "tool": "tool observation function function_response tool_response tool_result tool_results ipython",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
_MARKS = ("weight", "label", "train", "training", "loss")  # of a message: 0 or false says that it is not to be learned
_FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_KEYS = ("role", "content", "from", "value", "text")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    learned: frozenset[int] = frozenset()  # the indices of the assistant's messages that the loss counts


def make_conversation(turns: Any, *, prompt: Any = (), system: Any = None, tools: Any = None) -> Conversation:
    """`turns`, after a `system` text and the turns of a `prompt`, which are never learned."""
    asked = _as_list(prompt)
    given = [*asked, *_as_list(turns)]
    messages, learned = [], []
    for number, turn in enumerate(given, 1):
        try:
            message, is_wanted = _read_message(turn)
        except ValueError as error:
            raise ValueError(f"message {number} {error}") from None
        messages.append(message)
        learned.append(is_wanted and message["role"] == "assistant" and number > len(asked))
    roles = {message["role"] for message in messages}
    if "assistant" not in roles and (unknown := roles - _NAMES.keys()):
        raise ValueError(f"no message is the assistant's, and the role {min(unknown)[:40]!r} is unknown; rename it")
    if messages and is_given(system):
        content, own = _content(system, "system"), messages[0]
        if own["role"] != "system" or joined(own["content"]).strip() != joined(content).strip():
            messages, learned = [{"role": "system", "content": content}, *messages], [False, *learned]
    return Conversation(messages, _read_tools(tools), frozenset(at for at, flag in enumerate(learned) if flag))


def is_conversation(value: Any) -> bool:
    """Whether `value` is meant as a conversation, as objects or written out in a string. It may still be broken."""
    if isinstance(value, str):
        opens = re.match(r"""\s*\[\s*\{\s*["']""", value)
        return bool(opens and re.search(r"""(?i)["'](role|from)["']\s*:""", value))
    if isinstance(value, Mapping):
        return bool({"role", "from"} & value.keys())
    return isinstance(value, list | tuple) and any(isinstance(turn, Mapping) for turn in value[:1])


def is_given(value: Any) -> bool:
    """False for the ways in which a table says that a cell is empty."""
    if isinstance(value, float):
        return not math.isnan(value)
    return bool(value.strip()) if isinstance(value, str) else value is not None


def as_text(value: Any) -> str:
    """A number or an object, such as a tool's result, is written as JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str) if is_given(value) else ""


def joined(content: str | list[dict[str, str]]) -> str:
    """The text of a message's content."""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def parsed(value: Any, what: str) -> Any:
    """The objects that a string holds as JSON or, as pandas writes them, in Python's notation."""
    if not isinstance(value, str):
        return value
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return read(value.strip())
    raise ValueError(f"{what} not valid JSON: {value[:60]!r}")


def _as_list(turns: Any) -> Sequence[Any]:
    turns = parsed(turns, "the conversation is")
    if isinstance(turns, Mapping) and is_conversation(turns):
        if not all(isinstance(column, list) for column in turns.values()):
            return [turns]
        if len({len(column) for column in turns.values()}) == 1:  # datasets' Sequence stores a list for each key
            return [dict(zip(turns, values, strict=True)) for values in zip(*turns.values(), strict=True)]
    if not isinstance(turns, list | tuple):
        raise ValueError("a conversation must be a list of objects with role and content")
    return turns


def _read_message(turn: Any) -> tuple[Message, bool]:
    """The message, and whether its marks allow it to be learned."""
    if not isinstance(turn := parsed(turn, "is"), Mapping):
        raise ValueError("is not an object; a conversation must be a list of objects with role and content")
    message = {
        str(key).lower() if str(key).lower() in _KEYS else key: value
        for key, value in turn.items()
        if isinstance(value, str) or is_given(value)
    }
    role, content = message.pop("role", message.pop("from", None)), message.pop("content", message.pop("value", None))
    content = message.pop("text", None) if content is None else content
    if not isinstance(role, str):
        raise ValueError("needs a role and a content that is text")
    role = _ROLES.get(re.sub(r"[ -]", "_", role.strip().lower()), role)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role == "function_call":
        role, calls, content = "assistant", calls or content, None
    if calls := _read_calls(calls):
        message["tool_calls"] = calls
    if isinstance(content, list):
        thoughts = [part for part in content if isinstance(part, Mapping) and part.get("type") in REASONING]
        if thoughts:
            message[REASONING[0]] = "".join(as_text(part.get(part["type"]) or part.get("text")) for part in thoughts)
            content = [part for part in content if part not in thoughts]
    reasoning = [message.pop(key) for key in REASONING if key in message]
    if thought := next(filter(None, reasoning), None):
        message |= dict.fromkeys(REASONING, as_text(thought))
    if content is None and not calls and not thought:
        raise ValueError("needs a role and a content that is text")
    marks = {key: message.pop(key) for key in _MARKS if key in message}
    if role == "assistant" and "weight" in marks and _as_flag(marks["weight"]) is None:
        raise ValueError(f"has the weight {marks['weight']!r}, but a turn is learned or not; give it 1 or 0")
    is_wanted = all(_as_flag(mark) is not False for mark in marks.values())
    return {"role": role, "content": _content(content, role), **message}, is_wanted


def _as_flag(mark: Any) -> bool | None:
    """Also from text, which is how a column that holds only strings stores it. None for any other value."""
    return _FLAGS.get(str(mark).strip().lower())


def _content(content: Any, role: str) -> str | list[dict[str, str]]:
    """Text, or parts of text. Anything else is data, as a tool's result often is, and is written as JSON."""
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    is_speech = isinstance(content, list) and role != "tool"
    texts = [_text_of(part, is_speech) for part in parts]
    if parts and None not in texts:
        return [{"type": "text", "text": str(text)} for text in texts]
    for part, text in zip(parts, texts, strict=True):
        if is_speech and text is None and isinstance(part, Mapping) and ("type" in part or any(texts)):
            raise ValueError(f"has a part of type {part.get('type')!r}, and only text can be read")
    return "" if is_speech and not parts else as_text(content)


def _text_of(part: Any, may_be_bare: bool) -> str | None:
    """None unless it is a part of text. A bare one is a string, or an object with nothing but its text."""
    if not isinstance(part, Mapping):
        return part if may_be_bare and isinstance(part, str) else None
    if part.get("type") in ("text", "input_text", "output_text") or (may_be_bare and [*part] == ["text"]):
        return next((part[key] for key in ("text", "content", "value") if isinstance(part.get(key), str)), None)
    return None


def _read_calls(calls: Any) -> list[dict[str, Any]]:
    return [_read_call(call) for call in _objects(calls, "has a tool call that is")]


def _read_call(call: dict[str, Any]) -> dict[str, Any]:
    function = parsed(call.get("function") or call, "has a tool call that is")
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise ValueError("has a tool call without a name")
    given: Any = next((function[key] for key in ("arguments", "parameters", "args") if is_given(function.get(key))), {})
    arguments = parsed(given, "has tool arguments that are")
    if not isinstance(arguments, Mapping):
        arguments = parsed(arguments, "has tool arguments that are")  # some exports encode them twice
    if not isinstance(arguments, Mapping):
        raise ValueError(f"has tool arguments that are not an object: {as_text(arguments)[:60]!r}")
    own = {"type": "function", "function": {"name": function["name"], "arguments": dict(arguments)}}
    return {"id": str(call["id"]), **own} if is_given(call.get("id")) else own


def _read_tools(tools: Any) -> list[dict[str, Any]] | None:
    found = []
    for tool in map(_without_nulls, _objects(tools, "the tools are")):
        tool = {"type": "function", "function": tool} if "name" in tool and "function" not in tool else tool
        if isinstance(function := tool.get("function"), dict) and "parameters" in function:
            function["parameters"] = parsed(function["parameters"] or {}, "a tool's parameters are")
        found.append(tool)
    return found or None


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    """From one object or a list of them, either of which may be written out in a string."""
    value = parsed(value, what) if is_given(value) else None
    items = [parsed(item, what) for item in (value if isinstance(value, list | tuple) else [value]) if is_given(item)]
    if not all(isinstance(item, Mapping) for item in items):
        raise ValueError(f"{what} not an object or a list of objects: {as_text(value)[:60]!r}")
    return [dict(item) for item in items]


def _without_nulls(schema: Any) -> Any:
    """In a JSON schema a null is padding from a table that the row was once in, unless it is a default or constant."""
    if isinstance(schema, list):
        return [_without_nulls(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    return {key: _without_nulls(own) for key, own in schema.items() if own is not None or key in ("default", "const")}
