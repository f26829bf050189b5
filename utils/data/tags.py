"""Finding out where a template puts each message's words.

The conversation is rendered a second time with numbered tags among its words. If that text, less the tags, is the true
text, then each tag's position is exact, whatever the words spell and wherever the template moves them.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from .conversation import REASONING, Message

TOOLS = -1  # in place of a message's index, for the descriptions of the tools
# JSON, HTML escaping and changes of case all leave a tag as it is.
_TAG = re.compile(r"@7305186249@(\d+)@")
_ASIDES = (*REASONING, "tool_plan")  # what an assistant says beside its content, and a template may leave out
# What a template may look for in a message, such as </think> or /no_think.
_MARKER = re.compile(r"""<[^<>\s'"]+>|\[[^\[\]\s'"]+\]|(?<=['"])[^\w\s'"\\]\w+(?=['"])""")


class Point(NamedTuple):
    position: int  # in the text without tags
    turn: int
    tag: int


def markers_of(source: str) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted({*_MARKER.findall(source)}))) or "(?!)")


class Tagged:
    """A copy of a conversation with tags on both sides of the words between any two of the template's `markers`.

    With `edges`, the whole of each text is enclosed too, and with `blanks` an empty one gets a tag. Either can change
    what a template does, for instance if it tests how a message starts.
    """

    def __init__(
        self, messages: Sequence[Message], tools: Any, markers: re.Pattern[str], edges: bool, blanks: bool
    ) -> None:
        self.edges, self._blanks, self._markers = edges, blanks, markers
        self._turns: list[int] = []  # of each tag
        self._needed: list[tuple[int, str, range]] = []  # a turn, a part of it that must be shown, and that part's tags
        self.messages: list[Message] = []
        # A template may find the last question by comparing messages, so equal ones stay equal.
        keys = [at if own["role"] == "assistant" else repr(own) for at, own in enumerate(messages)]
        self._copies = Counter[int]()
        firsts: dict[int | str, int] = {}
        for turn, (key, message) in enumerate(zip(keys, messages, strict=True)):
            first = firsts.setdefault(key, turn)
            self.messages.append(self._tag_message(message, turn) if first == turn else self.messages[first])
            self._copies[first] += 1
        self.tools = self._tag_values(tools, TOOLS, only="description")

    def locate(self, tagged_text: str) -> tuple[str, list[Point]]:
        """The text without tags, and where they stood."""
        pieces, points, position = _TAG.split(tagged_text), [], 0
        for piece, tag in zip(pieces[:-1:2], map(int, pieces[1::2]), strict=True):
            position += len(piece)
            if tag < len(self._turns):
                points.append(Point(position, self._turns[tag], tag))
        return "".join(pieces[::2]), points

    def lost(self, points: Sequence[Point]) -> list[tuple[int, str]]:
        """The turns, and the parts of them, that these points do not show whole."""
        counts = Counter(point.tag for point in points)
        return [(turn, part) for turn, part, tags in self._needed if min(counts[t] for t in tags) < self._copies[turn]]

    def _tag_message(self, message: Message, turn: int) -> Message:
        # Many templates show either the text or the calls of a turn.
        part, content = None if "tool_calls" in message else "text", message["content"]
        needed = len(self._needed)
        if isinstance(content, list):
            content = [own | {"text": self._tag_text(own["text"], turn, part)} for own in content]
        elif content is not None:
            content = self._tag_text(content, turn, part)
        if message["role"] == "assistant":  # whose text may open with reasoning that the template drops
            self._needed[needed:] = [(turn, own, tags[-1:]) for _, own, tags in self._needed[needed:]]
        tagged = message | {"content": content}
        tagged |= {key: self._tag_values(message[key], turn) for key in _ASIDES if key in message}
        if "tool_calls" in message:
            tagged["tool_calls"] = [self._tag_call(call, turn) for call in message["tool_calls"]]
        return tagged

    def _tag_call(self, call: dict[str, Any], turn: int) -> dict[str, Any]:
        first = len(self._turns)
        function = self._tag_values(call["function"], turn)
        self._needed.append((turn, "tool call", range(first, len(self._turns))))
        return call | {"function": function}

    def _tag_values(self, value: Any, turn: int, only: str | None = None) -> Any:
        """Every string in `value`, or `only` those under that key."""
        if isinstance(value, dict):
            return {key: self._tag_values(own, turn, None if key == only else only) for key, own in value.items()}
        if isinstance(value, list):
            return [self._tag_values(own, turn, only) for own in value]
        return self._tag_text(value, turn) if isinstance(value, str) and only is None else value

    def _tag_text(self, text: str, turn: int, part: str | None = None) -> str:
        """No tag stands beyond white space at an end, where it would keep a template from trimming."""
        if not text.strip():
            return self._new_tag(turn) + text if part and self._blanks else text
        places: set[int] = set()
        bounds = [0, *(end for marker in self._markers.finditer(text) for end in marker.span()), len(text)]
        for start, stop in zip(bounds[::2], bounds[1::2], strict=True):
            if words := re.search(r"(?s)\w(.*\w)?", text[start:stop]):
                places |= {start + words.start(), start + words.end()}
        if self.edges or not places:
            places |= {len(text) - len(text.lstrip()), len(text.rstrip())}
        first, cuts = len(self._turns), sorted(places)
        pieces = [self._new_tag(turn) + text[at:to] for at, to in zip(cuts, [*cuts[1:], len(text)], strict=True)]
        if part:
            self._needed.append((turn, part, range(first, len(self._turns))))
        return text[: cuts[0]] + "".join(pieces)

    def _new_tag(self, turn: int) -> str:
        self._turns.append(turn)
        return f"@7305186249@{len(self._turns) - 1}@"
