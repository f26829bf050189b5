"""A record that has an answer to learn: a conversation, a prompt with its completion, or an instruction."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .conversation import Conversation, as_text, is_conversation, is_given, make_conversation, parsed
from .fields import CONTEXT, HISTORY, INSTRUCTION, SYSTEM, TOOLS, VERDICT, WEIGHT, named

_WRITTEN_OUT = re.compile(r"""\s*(\[\s*["']?)?\{\s*\\?["']|\s*\[\s*\]\s*$""")  # how objects in a string start


class Completion(NamedTuple):
    """Plain text, which goes through no template."""

    prompt: str
    answer: str


def read_example(
    values: Mapping[str, Any], record: Mapping[str, Any], has_template: bool
) -> Completion | Conversation | None:
    """The example in `values`, the record's main fields. None if they hold plain text or ids.

    Raises ValueError for one that is broken. The one value of a record with no field of an example's has the name "".
    """
    (name, first), *rest = values.items()
    if not rest:
        if isinstance(first, str) and not (name and _WRITTEN_OUT.match(first)):
            return None  # a field called conversation may hold prose
        if not name and not is_conversation(first):
            return None
        return make_conversation(first, system=_beside(record, SYSTEM), tools=_beside(record, TOOLS))
    answer, system, tools = rest[0][1], _beside(record, SYSTEM), _beside(record, TOOLS)
    if is_conversation(first) or (is_conversation(answer) and not isinstance(answer, str)):
        prompt = first if is_conversation(first) else [_turn("user", first)]
        turns = answer if is_conversation(answer) else [_turn("assistant", answer)]
        return make_conversation(turns, prompt=prompt, system=system, tools=tools)
    if not named([INSTRUCTION], [name]):
        return Completion(_paragraphs(system) + as_text(first), as_text(answer))

    question = "\n\n".join(as_text(text) for text in (first, _beside(record, CONTEXT)) if is_given(text))
    history = parsed(_beside(record, HISTORY) or [], "the history is")
    if not isinstance(history, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise ValueError("the history must be a list of pairs, each a question and its answer")
    if not has_template and not history:
        return Completion(_paragraphs(system, question), as_text(answer))
    turns = [turn for pair in (*history, (question, answer)) for turn in map(_turn, ("user", "assistant"), pair)]
    return make_conversation(turns, system=system, tools=tools)


def is_rejected(record: Mapping[str, Any]) -> bool:
    """Whether an example as a whole is marked as not to be learned."""
    verdict, weight = (str(_beside(record, names)).strip().lower() for names in (VERDICT, WEIGHT))
    if verdict in ("0", "0.0"):
        raise ValueError(
            "a label of 0 may mark a bad answer or name a class; write it as false to leave the row out, "
            "or rename the field to learn from the row"
        )
    return verdict == "false" or weight in ("0", "0.0")


def _beside(record: Mapping[str, Any], names: Sequence[str]) -> Any:
    return next((record[name] for name in named(names, record) if is_given(record[name])), None)


def _turn(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": as_text(content)}


def _paragraphs(*texts: Any) -> str:
    return "".join(f"{as_text(text)}\n\n" for text in texts if is_given(text))
