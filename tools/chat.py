"""Talk with a model in the terminal.

python tools/chat.py --model HuggingFaceTB/SmolLM2-135M-Instruct
python tools/chat.py --model runs/chat --document book.txt --save-state book.safetensors
"""

import contextlib
import copy
import importlib
import io
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from longzoo.files import claim
from longzoo.models.errors import ModelError
from longzoo.models.generation import stream
from longzoo.models.limits import MAX_LENGTH
from longzoo.utils.cli import script
from longzoo.utils.command_line import parse
from longzoo.utils.data.text import read_text
from longzoo.utils.dialogue import Dialogue
from longzoo.utils.errors import UserError
from longzoo.utils.flags import setting
from longzoo.utils.generation import open_chat
from longzoo.utils.generation_settings import GenerationSettings
from longzoo.utils.text import encodable, printable, without_surrogates

_FENCE = '"""'
_HELP = f"""\
/save FILE   save the conversation and its state, for --state
/reset       go back to where this conversation started
/exit        leave, as Ctrl-D does
{_FENCE}          open or close a message of several lines
Ctrl-C stops an answer."""


@dataclass(frozen=True, kw_only=True)
class Settings(GenerationSettings):
    """Talk with a model in the terminal. Without a terminal, each line of the input is a message."""

    document: tuple[Path, ...] = ()
    """Text files of any length, which are read at once and open your first message."""
    state: Path | None = None
    """Go on from a conversation that was saved, or from any state that this model's save_state wrote."""
    save_state: Path | None = None
    """Save the conversation and its state here when it ends."""
    max_new_tokens: int = setting(1024, at_least=1, at_most=MAX_LENGTH)
    """The longest answer."""


def note(text: str) -> None:
    """Everything but the answers goes to the standard error, so that they can be piped."""
    print(printable(text), file=sys.stderr)


def read_document(files: Sequence[Path]) -> str:
    texts = {file: "".join(read_text(file)).strip("\n") for file in files}
    if empty := [file for file, text in texts.items() if not text]:
        raise UserError(f"--document {empty[0]} holds no text")
    return "\n\n".join(texts.values())


def read_message(is_terminal: bool) -> tuple[str, bool]:
    """The next message, and whether it was fenced, in which case it is no command."""
    line = input("> " if is_terminal else "").removeprefix("\ufeff")
    if line.strip() != _FENCE:
        return line, False
    lines = []
    with contextlib.suppress(EOFError):
        while (line := input(". " if is_terminal else "")).strip() != _FENCE:
            lines.append(line)
    return "\n".join(lines), True


def print_answer(dialogue: Dialogue, message: str, settings: Settings) -> None:
    seed = None if settings.seed is None else settings.seed + len(dialogue.messages)  # other draws in each turn
    options = {"seed": seed, **settings.sampling(dialogue.model)}
    try:
        with contextlib.closing(dialogue.answer(message, settings.max_new_tokens, options)) as pieces:
            for piece in pieces:
                print(encodable(printable(piece)), end="", flush=True)
    finally:
        print(flush=True)
    if dialogue.was_cut_short:
        note(f"(The answer was cut at --max-new-tokens {settings.max_new_tokens}.)")


def save(dialogue: Dialogue, file: Path, settings: Settings) -> None:
    try:
        claim(file, inputs=[settings.state, *settings.document])
        dialogue.save(file)
    except OSError as error:
        raise UserError(str(error)) from error
    note(f"Saved. To go on from here, give --state {shlex.quote(str(file))}")


def converse(dialogue: Dialogue, settings: Settings) -> None:
    """In a terminal, a mistake does not end the conversation."""
    start, is_terminal = copy.copy(dialogue), sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if is_terminal:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` line editing and a history
        note("Ctrl-C stops an answer, Ctrl-D leaves, and /help lists the commands.")
    while True:
        try:
            message, is_fenced = read_message(is_terminal)
            is_command = not is_fenced and re.match(r"/[a-z]+(\s|$)", message)
            match message.strip().split(maxsplit=1) if is_command else None:
                case ["/exit" | "/quit"]:
                    return
                case ["/help"]:
                    note(_HELP)
                case ["/reset"]:
                    dialogue.return_to(start)
                case ["/save", name]:
                    save(dialogue, Path(name).expanduser(), settings)
                case [word, *_]:
                    raise UserError(f"{word} is not /save FILE, /reset, /help or /exit; to send it, put a space first")
                case _ if message.strip():
                    print_answer(dialogue, message, settings)
        except EOFError:
            return
        except KeyboardInterrupt:
            note("(Stopped. Ctrl-D leaves.)")
        except (UserError, ModelError) as error:
            if not is_terminal:
                raise
            note(f"error: {error}")


@script
def main(argv: Sequence[str] | None = None) -> None:
    settings = parse(Settings, argv, aliases={"m": "model"})
    claim(settings.save_state, inputs=[settings.state, *settings.document])
    document = read_document(settings.document)
    model, tokenizer = settings.open_model()
    dialogue = Dialogue(model, tokenizer, open_chat(model, tokenizer, settings.chat_template), settings.slice_length)
    # An empty request checks the flags before a long document is read.
    list(stream(model, [], slice_length=settings.slice_length, **settings.sampling(model)))
    if settings.seed is None:
        torch.seed()
    if settings.state:
        dialogue.load(settings.state)
    if document or settings.system is not None:
        dialogue.open_with(settings.system and without_surrogates(settings.system), document)
    try:
        converse(dialogue, settings)
    finally:
        if settings.save_state:
            save(dialogue, settings.save_state, settings)


if __name__ == "__main__":
    main()
