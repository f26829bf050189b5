"""Which fields of a record, or columns of a table, are read."""

import functools
import re
from collections.abc import Collection, Sequence

from ..errors import UserError

FIELDS = ("token_ids", "input_ids", "text")  # ids first: a tokenized table often keeps its text
MASK, LABELS = "attention_mask", "labels"
LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
BESIDE_IDS = (MASK, LABELS, *LOSS_MASKS)

CHATS, INSTRUCTION = ("messages", "conversations", "conversation"), "instruction"
_PAIRS = {"prompt": ("completion", "response"), INSTRUCTION: ("output", "response", "completion")}
SYSTEM, TOOLS = ("system", "system_prompt"), ("tools", "functions")
CONTEXT, HISTORY = ("input", "context"), ("history",)
VERDICT, WEIGHT = ("label", "kto_tag"), ("weight",)
BESIDE_EXAMPLES = (SYSTEM, TOOLS, CONTEXT, HISTORY, VERDICT, WEIGHT)

PROSE = re.compile(r"content|body|document|article|page|story|code|sentence", re.IGNORECASE)
_NOT_PROSE = re.compile(
    r"(.*[\W_])?(u?u?id|key|index|ur[li]|link|path|file(name)?|source|lang(uage)?|date|time(stamp)?|label|hash|meta)|",
    re.IGNORECASE,
)


def named(wanted: Sequence[str], names: Collection[str]) -> list[str]:
    """The names that are the first of `wanted` to occur: as it is spelled, else in any case and without spaces."""
    for spelling in (str, _loosely):
        for word in map(spelling, wanted):
            if found := [name for name in names if spelling(name) == word]:
                return found
    return []


def example_fields(names: Collection[str], chosen: str | None) -> list[str]:
    """Among `names`: a conversation's field, or a prompt's and its answer's. None, if one holds text or ids.

    `chosen` is --text-field.
    """
    if chosen:
        return named([chosen], names)[:1] if named(CHATS, [chosen]) else []
    if named(FIELDS, names):
        return []
    pairs = ([*named([prompt], names)[:1], *named(answers, names)[:1]] for prompt, answers in _PAIRS.items())
    return named(CHATS, names)[:1] or next((pair for pair in pairs if len(pair) == 2), [])


def known_fields(names: Collection[str], chosen: str | None) -> list[str]:
    """The fields that a record with these `names` is read from, going by the names alone."""
    return example_fields(names, chosen) or named([chosen] if chosen else FIELDS, names)


def is_prose(name: str) -> bool:
    """Whether a field of this name holds text, even where that spells a conversation."""
    return bool(named(FIELDS, [name]) or PROSE.fullmatch(name.strip()))


def is_usual(name: str) -> bool:
    """Whether a column of this name is one that we read, or one that tables often have beside it."""
    known = [*CHATS, *BESIDE_IDS, *(own for names in BESIDE_EXAMPLES for own in names)]
    return bool(is_prose(name) or named(known, [name]) or _NOT_PROSE.fullmatch(name.strip()))


def choose_column(origin: str, names: Sequence[str], texts: Sequence[str], chosen: str | None) -> str:
    """The column with a known name, else the one among `texts`, the columns of strings, that can be prose."""
    wanted = (chosen,) if chosen else FIELDS
    found = named(wanted, names)
    if not found and not chosen:
        found = [name for name in texts if not _NOT_PROSE.fullmatch(name.strip())]
        if found and list(filter(PROSE.fullmatch, found)) == [names[0]]:
            return names[0]
    if len(found) == 1:
        return found[0]
    problem = "several columns that may be the text" if found else f"no column {' or '.join(wanted)}"
    choices = ", ".join(repr(name[:40]) for name in (found or names)[:30])
    raise UserError(f"{origin} has {problem}; choose one of {choices} with --text-field")


@functools.lru_cache(maxsize=1024)
def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()
