"""Which parts of a rendered conversation are the assistant's, under any template.

Tags give the exact place of everyone's words, so what lies between two turns' words is the template's own text: the end
of one turn and the header of the next. An answer starts where the generation prompt would have stopped, and ends where
the text would have ended had it been the last turn. Both are read off a rendering of a few turns, so the work grows
with the conversation's length and not with its square. Every function raises ValueError for a row that it cannot vouch
for.
"""

import bisect
import functools
import itertools
import re
from collections.abc import Collection, Sequence

from .conversation import Conversation, Message
from .tags import Point, Tagged, markers_of
from .template import ANSWER, ARGUMENT, CALL, QUESTION, Span, Template

MARK = re.compile(r"<[^<>\n]{1,60}>|\[[^\[\]\n]{1,60}\]")  # such as <|im_end|> or [/INST]
_PIECE = re.compile(rf"(?s){MARK.pattern}|\w+|.")


class Layout:
    """What a template writes around plain turns."""

    def __init__(self, template: Template, special_tokens: Collection[str]) -> None:
        self.template, self._special_tokens = template, special_tokens
        self.markers = markers_of(template.source)
        self.question, answer = template.fit([QUESTION, ANSWER])
        asked, answered = QUESTION["content"], ANSWER["content"]

        def around(*messages: Message, prompt: bool = False) -> list[str]:
            """The template's own text: before, between and after the messages' words."""
            texts = re.split(f"{asked}|{answered}", template.render_excerpt(messages, prompt=prompt))
            if len(texts) <= len(messages):
                raise ValueError("the chat template does not show all that the user and the assistant say")
            return texts

        self.prompt = around(self.question, prompt=True)[-1]  # from a question's last word to its answer
        self.ending = around(self.question, answer)[-1]  # from the last answer's last word to the end of the text
        unprompted = around(self.question)[-1]
        preamble, to_answer, to_question, *_ = around(self.question, answer, self.question, answer)
        self._openers = _openers(preamble)
        self._header = self.prompt[_shared(unprompted, self.prompt) : _shared(to_answer, self.prompt)]
        is_alike = self.ending.strip() and to_question.startswith(self.ending)
        closing = self.ending if is_alike else to_question[: self._find_end_mark(self.ending, to_question, 0)]
        self.has_end_mark = bool(closing.strip())
        self.leaves_last_open = self.has_end_mark and not self.ending.strip()  # the mark only separates turns
        self._trailer = self._find_trailer(closing, unprompted)
        self._closing = self.ending.removesuffix(self._trailer).strip() or to_question[: self.end_in(to_question, "")]

    def start_in(self, gap: str, prompt: str | None) -> int | None:
        """Where an answer starts in the text before its words, given what the generation prompt has there."""
        start = None
        if prompt is not None and ((shared := _shared(prompt, gap)) or not prompt):
            start = shared
        # The turn before may end in another way when it is the last, or there may be none.
        if self._header.strip() and (at := gap.find(self._header)) >= 0:
            start = max(start or 0, at + len(self._header))
        return start

    def end_in(self, gap: str, ending: str) -> int:
        """Where an answer ends in the text after its words, given how the text would end if it were the last turn."""
        closing = ending.removesuffix(self._trailer)
        is_alike = gap.startswith(closing) and not self.leaves_last_open
        end = len(closing) if is_alike else self._find_end_mark(closing, gap, _shared(closing, gap))
        if not self.has_end_mark and (mark := MARK.match(gap, end)) and mark[0] in self._special_tokens:
            return mark.end()  # with no end mark, a model stops by writing the token that opens the next turn
        return end

    def end_of_call(self, gap: str, end: int) -> int:
        """`end`, or that of the end mark which follows it, for a template that closes some calls and not others."""
        at = gap.find(self._closing) if self._closing.strip() else -1
        between = _PIECE.findall(gap[end:at].strip())
        is_own = at >= end and all(MARK.fullmatch(piece) and piece not in self._openers for piece in between)
        return at + len(self._closing) if is_own else end

    @functools.cached_property
    def closings(self) -> list[str]:
        """The texts with which a model ends an answer and, if the template has them, a tool call."""
        found = [self._closing]
        try:
            _, shown, rest = self.template.render_excerpt(self.template.fit([QUESTION, CALL])).rpartition(ARGUMENT)
        except ValueError:
            return found
        is_closed = shown and self.has_end_mark and not self.leaves_last_open
        return [*found, rest.removesuffix(self._trailer)] if is_closed else found

    def _find_trailer(self, closing: str, unprompted: str) -> str:
        """What the template writes after the whole conversation, such as an end token or the next header.

        `closing` ends an answer that is not the last, and `unprompted` follows a question that ends the conversation.
        """
        if self.ending.startswith(closing):
            # Without an end mark, what follows is kept as one, unless it is a header.
            return self.ending[len(closing) :] if closing.strip() or self.prompt.endswith(self.ending) else ""
        # The last answer has an end mark of its own, which is no part of the trailer.
        starts = [mark.start() for mark in MARK.finditer(self.ending)][1:]
        return next((self.ending[at:] for at in starts if unprompted.endswith(self.ending[at:])), "")

    def _find_end_mark(self, closing: str, gap: str, start: int) -> int:
        """The end of a turn that closes unlike a last one. Up to `start`, the text is known to be the turn's."""
        for piece in _PIECE.finditer(gap, start):
            if piece[0] in self._openers:
                return piece.start()
        shared = _shared(closing, gap)
        if shared > start and gap[:shared].strip():
            return shared
        mark = re.compile(rf"\s*({MARK.pattern})?\s*").match(gap, shared)
        return mark.end() if mark else shared


def find_answers(layout: Layout, conversation: Conversation) -> tuple[str, list[Span]]:
    """The conversation's text, and the spans of it that are to be learned."""
    rendering = _Rendering(layout, conversation)
    return rendering.text, [span for turn, span in rendering.answers() if turn in conversation.learned]


class _Rendering:
    def __init__(self, layout: Layout, conversation: Conversation) -> None:
        self._layout, self._template = layout, layout.template
        self._messages, self._tools = self._template.fit(conversation.messages), conversation.tools
        self.text, self._marked = self._template.render_marked(self._messages, self._tools)
        # Tags at the edges are the more exact, but some templates react to them.
        for edges, blanks in itertools.product((True, False), repeat=2):
            self._tagged = Tagged(self._messages, self._tools, layout.markers, edges, blanks)
            if (points := self._locate(len(self._messages), self.text)) is not None:
                break
        else:
            raise ValueError("the chat template rewrites the messages, so the assistant's words cannot be told apart")
        if any(self._messages[turn]["role"] == "system" for turn, _ in self._tagged.lost(points)):
            points = self._restore_system(points)
        if lost := self._tagged.lost(points):
            turn, part = lost[0]
            raise ValueError(
                f"the chat template leaves out the {part} of {self._name(turn)}, or some of it; "
                "remove that from the data, or give a --chat-template that shows it, such as chatml"
            )
        # A tool's result may repeat the name that the assistant called. Only its first showing is the assistant's.
        firsts = {point.tag: at for at, point in reversed(list(enumerate(points)))}
        self._points = [p for at, p in enumerate(points) if not self._is_answer(p.turn) or firsts[p.tag] == at]

    def answers(self) -> list[tuple[int, Span]]:
        """A turn and a span for each run of the assistant's words. No span reaches anyone else's words."""
        runs = [list(run) for _, run in itertools.groupby(self._points, lambda point: point.turn)]
        spans, done = [], 0
        for at, run in enumerate(runs):
            if not self._is_answer(turn := run[0].turn):
                continue
            before = runs[at - 1][-1] if at else None
            low = before.position if before else 0
            high = runs[at + 1][0].position if at + 1 < len(runs) else len(self.text)
            start = self._layout.start_in(self.text[low : run[0].position], self._prompt_after(before, turn))
            if start is None:
                start = (done if before and self._is_answer(before.turn) else run[0].position) - low
            gap = self.text[run[-1].position : high]
            end = self._layout.end_in(gap, self._ending_after(run[-1]))
            if "tool_calls" in self._messages[turn]:
                end = self._layout.end_of_call(gap, end)
            # Two answers in a row may be joined, and a template may leave the last one open.
            may_be_open = self._is_answer(runs[at + 1][0].turn) if at + 1 < len(runs) else self._layout.leaves_last_open
            if self._layout.has_end_mark and not gap[:end].strip() and not may_be_open:
                raise ValueError(f"the chat template gives {self._name(turn)} no end mark, unlike other answers")
            span = max(done, low + start), run[-1].position + end
            span = self._as_marked(span, run[0].position, max(done, low), high)
            spans.append((turn, span))
            done = span[1]
        return spans

    def _as_marked(self, span: Span, first_word: int, low: int, high: int) -> Span:
        """A template's {% generation %} tags decide, if they hold the whole answer and nobody else's words."""
        at = bisect.bisect_right(self._marked, first_word, key=lambda marked: marked[0]) - 1
        if at < 0:
            return span
        start, stop = self._marked[at]
        is_whole = first_word <= stop and not self.text[stop : span[1]].strip()
        return (start, stop) if is_whole and low <= start and stop <= high else span

    def _prompt_after(self, point: Point | None, turn: int) -> str | None:
        """What follows `point` in the prompt for this turn, if the turns just before it make a prompt."""
        if point and turn and self._is_plain(turn - 1, "user") and self._is_from(point, turn - 1):
            return self._layout.prompt
        # The excerpt reaches back over tools' results and turns without tags, and opens as a conversation must.
        first = max(0, turn - 1)
        while first and (
            self._messages[first]["role"] == "tool" or self._tagged.messages[first] == self._messages[first]
        ):
            first -= 1
        excerpt = self._tagged.messages[first:turn]
        if first > 1 and excerpt[0]["role"] != "user":
            excerpt = [self._layout.question, *excerpt]
        if first == 1 or (first and point and point.turn == 0 and self._messages[0]["role"] == "system"):
            excerpt = [self._tagged.messages[0], *excerpt]
        try:
            return self._after(point, excerpt, prompt=True)
        except ValueError:
            return None

    def _ending_after(self, point: Point) -> str:
        """What follows `point`, the last of an answer, when that answer ends the conversation."""
        if self._is_plain(point.turn, "assistant"):
            return self._layout.ending
        return self._after(point, [self._layout.question, self._tagged.messages[point.turn]])

    def _after(self, point: Point | None, excerpt: Sequence[Message], prompt: bool = False) -> str:
        text, points = self._tagged.locate(self._template.render_excerpt(excerpt, self._tagged.tools, prompt))
        if point is None:
            return text
        if not (places := [own.position for own in points if own.tag == point.tag]):
            raise ValueError(f"the chat template does not show {self._name(point.turn)} in a shorter conversation")
        return text[places[0 if self._is_answer(point.turn) else -1] :]

    def _locate(self, count: int, text: str, prompt: bool = False) -> list[Point] | None:
        """The points in `text`, the rendering of the first `count` messages. None if the tags change it."""
        try:
            tagged_text = self._template.render(self._tagged.messages[:count], self._tagged.tools, prompt)
        except ValueError:
            return None
        untagged, points = self._tagged.locate(tagged_text)
        return points if untagged == text else None

    def _restore_system(self, points: list[Point]) -> list[Point]:
        """Mistral's templates show the system turn only in a last question, so they drop it once that is answered.

        The text up to the last question is then taken from the prompt, which is what the model reads when it is used.
        """
        turn = max((at for at, message in enumerate(self._messages) if message["role"] == "user"), default=0)
        prompt = self._template.render(self._messages[: turn + 1], self._tools, prompt=True)
        head = self._locate(turn + 1, prompt, prompt=True)
        tail = [at for at, point in enumerate(points) if head and point.tag == head[-1].tag]
        if not head or not tail:
            return points
        cut = points[tail[-1]].position
        self.text, self._marked = prompt[: head[-1].position] + self.text[cut:], []
        return head + [own._replace(position=own.position + head[-1].position - cut) for own in points[tail[-1] + 1 :]]

    def _is_answer(self, turn: int) -> bool:
        return turn >= 0 and self._messages[turn]["role"] == "assistant"

    def _is_from(self, point: Point, turn: int) -> bool:
        return point.turn >= 0 and self._tagged.messages[point.turn] is self._tagged.messages[turn]

    def _is_plain(self, turn: int, role: str) -> bool:
        """Whether the layout already knows what stands around this turn."""
        message = self._messages[turn]
        is_text = message["role"] == role and len(message) == 2 and isinstance(message["content"], str)
        return is_text and self._tagged.edges and not self._tools and message["content"][-1:].strip() != ""

    def _name(self, turn: int) -> str:
        return f"message {turn + 1} ({self._messages[turn]['role'][:40]})"


def _shared(one: str, other: str) -> int:
    """The length of the beginning that both have. It divides no word or mark, unless `one` ends there."""
    if other.startswith(one):
        return len(one)
    pairs = zip(_PIECE.finditer(one), _PIECE.finditer(other), strict=False)
    return next((mine.start() for mine, theirs in pairs if mine[0] != theirs[0]), len(other))


def _openers(preamble: str) -> set[str]:
    """Pieces that start a turn and never end one: those that the text starts with, and a question's own mark."""
    pieces = [piece for piece in _PIECE.findall(preamble) if piece.strip()]
    return {*pieces[:1], *itertools.takewhile(MARK.fullmatch, pieces), *filter(MARK.fullmatch, pieces[-1:])}
