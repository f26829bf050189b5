"""A conversation with a model that does not read its earlier turns again.

Each turn renders the whole conversation with the chat template. Usually that text begins with the text that the state
has already read, and then only the rest is tokenized and read. If the template has rewritten an earlier turn, the
conversation is read from its start. Either way the model sees exactly the tokens of the whole rendered text.
"""

from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError
from tqdm import tqdm

from ..models.base import LanguageModel
from ..models.formats.state_file import read_conversation, write_state
from ..models.generation import prefill, require_room, stream
from .data.chat import Chat
from .errors import UserError
from .generation import Reply, chat_prompt, endings, extend
from .inference import banned_ids
from .tokenizer import Tokenizer

_HELD_BACK = 8  # tokens kept out of the state, since text that follows them may change how they are split
_CONTEXT = 1024  # characters that are tokenized again before new text, so that it is not taken for a beginning


class _Memory(NamedTuple):
    """`state` has read all the tokens of `text` but the last few, which are `held`."""

    text: str
    held: list[int]
    state: Any


class _Saved(BaseModel, strict=True):
    """What a state's file holds of the conversation."""

    messages: list[dict[str, str]]
    document: str
    text: str
    held: list[int]
    follows_a_state: bool


class Dialogue:
    """A turn that fails, or that is stopped before its answer begins, changes nothing."""

    def __init__(self, model: LanguageModel, tokenizer: Tokenizer, chat: Chat, slice_length: int = 4096) -> None:
        self.model, self.tokenizer, self.chat, self.slice_length = model, tokenizer, chat, slice_length
        self.messages: tuple[dict[str, str], ...] = ()
        self.was_cut_short = False  # whether the last answer reached its limit of tokens
        self._document = ""  # opens the user's next message
        self._memory = _Memory("", [], None)
        self._origin: _Memory | None = self._memory  # what came before the first turn; None if that state is not kept
        self._end_ids, self._stops = endings(model, tokenizer, chat)

    def load(self, file: Path) -> None:
        """Go on with a saved conversation, or start one after any other state of this model."""
        state = self.model.load_state(file)
        self.model.check_state(state, 1)
        if (content := read_conversation(file)) is None:
            self._memory = self._origin = _Memory("", [], state)
            return
        try:
            saved = _Saved.model_validate_json(content)
        except ValidationError:
            raise UserError(f"the conversation in {file} is damaged") from None
        self.messages, self._document = tuple(saved.messages), saved.document
        self._memory = _Memory(saved.text, saved.held, state)
        self._origin = None if saved.follows_a_state else _Memory("", [], None)

    def return_to(self, earlier: "Dialogue") -> None:
        """`earlier` is a `copy.copy` of this one. That is a snapshot, since no turn changes a value in place."""
        vars(self).update(vars(earlier))

    def save(self, file: Path) -> None:
        text, held, state = self._memory
        saved = _Saved(
            messages=list(self.messages),
            document=self._document,
            text=text,
            held=held,
            follows_a_state=self._origin is None or self._origin.state is not None,
        )
        state = self.model.zero_state(1) if state is None else state
        write_state(file, state, self.model, saved.model_dump_json().encode())

    def open_with(self, system: str | None = None, document: str = "") -> None:
        """Add a system message, and a document for the user's next message to begin with. Both are read now."""
        if system is not None:
            if self.messages or self._document:
                raise UserError("the saved conversation has already begun, so it cannot get another system message")
            self.messages = ({"role": "system", "content": system},)
        if document:
            self._document += f"{document}\n\n"
        # What two different next messages share is what any will start with.
        self._memory = self._read(_shared_start(*(chat_prompt(self.chat, self._asking(text)) for text in "01")))

    def answer(self, text: str, max_new_tokens: int, options: Mapping[str, Any]) -> Generator[str, None, None]:
        """Yields the answer in pieces. If it is stopped, the conversation keeps the part that was generated.

        The `options` are those of `models.generation.stream`.
        """
        messages = self._asking(text)
        prompt = chat_prompt(self.chat, messages)
        # The header of the answer stays out of the state, since a template may word it differently in later turns.
        memory = self._read(_shared_start(chat_prompt(self.chat, messages, with_header=False), prompt))
        state, ids = self._unread(prompt, memory)
        banned = banned_ids(self.tokenizer, self.model) - {*self._end_ids}
        columns = stream(
            self.model, [ids], max_new_tokens, state=state, eos_id=self._end_ids, banned_ids=banned, **options
        )
        reply = Reply(self.tokenizer, self._stops, starts_text=True)
        try:
            for (piece,) in extend([reply], columns):
                yield piece
        finally:
            if reply.text or reply.has_ended:
                self.messages = (*messages, {"role": "assistant", "content": reply.text})
                self._memory, self._document, self.was_cut_short = memory, "", len(reply.ids) == max_new_tokens

    def _asking(self, text: str) -> tuple[dict[str, str], ...]:
        return (*self.messages, {"role": "user", "content": self._document + text})

    @torch.no_grad()
    def _read(self, text: str) -> _Memory:
        state, ids = self._unread(text, self._memory)
        ids, held = ids[:-_HELD_BACK], ids[-_HELD_BACK:]
        require_room(self.model, 1, len(ids), min(self.slice_length, len(ids)))
        with tqdm(desc="Reading", total=len(ids), unit=" tokens", delay=2, leave=False, disable=None) as bar:
            for start in range(0, len(ids), self.slice_length):
                piece = ids[start : start + self.slice_length]
                state = prefill(self.model, [piece], self.slice_length, state)[1]
                bar.update(len(piece))
        return _Memory(text, held.tolist(), state)

    def _unread(self, text: str, latest: _Memory) -> tuple[Any, NDArray[np.int64]]:
        """A state that has read the start of `text`, and the ids of the rest."""
        for memory in (latest, self._origin):
            if memory and text.startswith(memory.text):
                start = max(0, len(memory.text) - _CONTEXT)
                before = self.tokenizer.encode(memory.text[start:])
                ids = np.concatenate([np.empty(0, np.int64), *self.tokenizer.encode_stream([text[start:]])])
                read = max(0, len(before) - len(memory.held))
                if ids[:read].tolist() + memory.held == before:
                    return memory.state, ids[read:]
        raise UserError(
            "the chat template has changed an earlier turn, and the state that this conversation began with is not in "
            "its file; use the template that it was saved with, or start from that first state"
        )


def _shared_start(one: str, other: str) -> str:
    if other.startswith(one):
        return one
    return one[: next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(other))]
