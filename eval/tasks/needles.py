"""The passkey task and four in the style of RULER (Hsieh et al. 2024). Each makes a row as long as its text."""

import string
from collections.abc import Sequence

import numpy as np

from ...utils.errors import UserError
from ...utils.tokenizer import Tokenizer
from .haystack import Example, Ids, hide

RULER_TASKS = ("single", "multi-query", "variable-tracking", "frequent-words")  # in the order of --task-id
VOCABULARY = 2000  # of the frequent-words task


class Needles:
    def __init__(self, tokenizer: Tokenizer, key_length: int = 10) -> None:
        self.tokenizer, self.key_length = tokenizer, key_length
        self._start = tokenizer.prompt_start
        self._end = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
        self._delimiter = tokenizer.encode("|")
        self._announcement = self._delimiter + tokenizer.encode("Passkey:")
        self._question = self._delimiter + tokenizer.encode("What was it? Passkey:")
        self._key_ids = np.flatnonzero(tokenizer.token_bytes)  # no special id

    @property
    def ending_length(self) -> int:
        """The tokens of a passkey row's question and answer, which are more than its needle's."""
        return len(self._question) + self.key_length

    def passkey(
        self,
        text: Ids,
        rng: np.random.Generator,
        *,
        depth: float | None = None,
        before: int | None = None,
        piece: int | None = None,
    ) -> Example:
        """A key of random ids, `depth` (0 to 1) into the filler or else anywhere.

        The needle ends by position `before`, and crosses no multiple of `piece`.
        """
        filler, needle, ending = self._draw_key(text, rng, self._key_ids, [])
        starts = np.arange(len(filler) + 1) + len(self._start)
        if before is not None:
            starts = starts[starts + len(needle) <= before]
        if piece is not None:
            starts = starts[starts % piece + len(needle) <= piece]
        if len(starts) == 0:
            room = f"a piece of {piece}" if piece and piece < len(needle) else f"the first {max(0, before or 0)}"
            raise UserError(
                f"the needle of {len(needle)} tokens cannot fit in {room} of a row of {len(text)}; "
                "raise --seq-length or --needle-piece, or lower --segment-size or --needle-margin"
            )
        start = starts[rng.integers(len(starts)) if depth is None else round(depth * (len(starts) - 1))]
        ids = hide(filler, [needle], [start - len(self._start)], ending)
        return self._example(ids, self.key_length, self.key_length, 0)

    def decoy(self, text: Ids, rng: np.random.Generator) -> Ids:
        """`text` with a near miss written over it: a key whose announcement has only half of its tokens."""
        words = len(self._announcement)
        needle = np.array(self._announcement + rng.choice(self._key_ids, self.key_length).tolist() + self._delimiter)
        kept = np.delete(np.arange(len(needle)), rng.permutation(words)[words // 2 :])
        text = text.copy()
        text[rng.integers(len(text) - len(needle) + 1) + kept] = needle[kept]
        return text

    def ruler(self, task: str, text: Ids, rng: np.random.Generator) -> Example:
        if task == "single":
            filler, needle, ending = self._draw_key(text, rng, self._key_ids[self._key_ids >= 100], self._end)
            ids = hide(filler, [needle], [int(rng.integers(len(filler) + 1))], ending)
            return self._example(ids, self.key_length, self.key_length, len(self._end))
        if task == "multi-query":
            return self._multi_query(text, rng)
        if task == "variable-tracking":
            return self._variable_tracking(text, rng)
        return self._frequent_words(len(text), rng)

    def _draw_key(
        self, text: Ids, rng: np.random.Generator, pool: Ids, end: list[int]
    ) -> tuple[Ids, list[int], list[int]]:
        """The filler that is left, the needle, and the question with its answer."""
        if len(pool) == 0:
            raise UserError(f"the tokenizer {self.tokenizer.name} has too few ids to draw a key from")
        wording = self._announcement + self._delimiter + self._question + end
        filler = self._filler(text, len(wording) + 2 * self.key_length)
        key = rng.choice(pool, self.key_length).tolist()
        return filler, self._announcement + key + self._delimiter, self._question + key + end

    def _multi_query(self, text: Ids, rng: np.random.Generator) -> Example:
        names, values = _words(rng, string.ascii_uppercase, 6), _numbers(rng, 6, 6)
        facts = [f"|The number of {name} is {value}.|" for name, value in zip(names, values, strict=True)]
        first, second = rng.choice(len(names), 2, replace=False)
        question = f"|What are the numbers of {names[first]} and {names[second]}? They are"
        return self._scatter(text, rng, facts, question, "", f" {values[first]} {values[second]}")

    def _variable_tracking(self, text: Ids, rng: np.random.Generator) -> Example:
        names, values = _words(rng, string.ascii_uppercase, 6), _numbers(rng, 8, 2)
        chains = [[values[0], *names[:3]], [values[1], *names[3:]]]
        links = [iter(zip(chain[1:], chain, strict=False)) for chain in chains]
        # The chains are shuffled together, and a name is still set before it is used.
        facts = ["|Let {} = {}.|".format(*next(links[chain])) for chain in rng.permutation([0, 0, 0, 1, 1, 1])]
        value, *holders = chains[rng.integers(2)]
        question = f"|Which names hold {value}? They are"
        return self._scatter(text, rng, facts, question, f" {holders[0]} {holders[1]}", f" {holders[2]}")

    def _frequent_words(self, length: int, rng: np.random.Generator) -> Example:
        """The word of rank k appears in proportion to 1 / k², and dots stand in for rank 1."""
        words = ["...", *_words(rng, string.ascii_lowercase, VOCABULARY - 1)]
        shares = np.arange(1.0, VOCABULARY + 1) ** -2
        shares = shares[shares * length >= 1]  # rarer words never appear
        spelt = [self.tokenizer.encode(f" {word}") for word in words[: max(4, len(shares))]]
        question = self.tokenizer.encode("|Leaving out the dots, which three words are most frequent? They are")
        answer = [token for word in spelt[1:4] for token in word]
        ending = question + answer + self._end
        room = len(self._filler(np.empty(length, dtype=np.int64), len(ending)))
        counts = (shares * room / (shares * [len(word) for word in spelt[: len(shares)]]).sum()).astype(np.int64)
        if len(counts) < 5 or not (np.diff(counts[:5]) < 0).all():
            raise UserError(f"a row of {length} tokens is too short for three words to be the most frequent")
        said = [token for rank in rng.permutation(np.repeat(np.arange(len(counts)), counts)) for token in spelt[rank]]
        dots = np.resize(spelt[0], room - len(said))
        return self._example(hide(dots, [said], [len(dots)], ending), len(answer), len(answer), len(self._end))

    def _scatter(
        self, text: Ids, rng: np.random.Generator, facts: Sequence[str], question: str, unscored: str, scored: str
    ) -> Example:
        needles = [self.tokenizer.encode(fact) for fact in facts]
        asked, lead, answer = (self.tokenizer.encode(part) for part in (question, unscored, scored))
        ending = asked + lead + answer + self._end
        filler = self._filler(text, sum(map(len, needles)) + len(ending))
        places = sorted(rng.integers(len(filler) + 1, size=len(needles)).tolist())
        return self._example(hide(filler, needles, places, ending), len(lead + answer), len(answer), len(self._end))

    def _filler(self, text: Ids, planted: int) -> Ids:
        planted += len(self._start)
        if planted > len(text):
            raise UserError(
                f"the needle, question and answer take at least {planted} tokens and cannot fit in a row of "
                f"{len(text)}; use longer rows"
            )
        return text[: len(text) - planted]

    def _example(self, ids: Ids, answer: int, scored: int, after: int) -> Example:
        """The row ends in `answer` tokens, of which the last `scored` count, and `after` more."""
        ids = np.concatenate((self._start, ids)) if self._start else ids
        stop = len(ids) - after
        return Example(ids, stop - answer, slice(stop - scored, stop))


def _words(rng: np.random.Generator, alphabet: str, count: int) -> list[str]:
    """Distinct words of five letters."""
    digits = rng.choice(len(alphabet) ** 5, count, replace=False)[:, None] // len(alphabet) ** np.arange(5)
    words: list[str] = np.array(list(alphabet))[digits % len(alphabet)].view("U5").ravel().tolist()
    return words


def _numbers(rng: np.random.Generator, digits: int, count: int) -> list[str]:
    """Distinct numbers."""
    return [str(10 ** (digits - 1) + number) for number in rng.choice(9 * 10 ** (digits - 1), count, replace=False)]
