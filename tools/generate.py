"""Generate text with any model.

python tools/generate.py --model runs/amber-demo --prompt "def main("
python tools/generate.py --model runs/d3pm-demo --prompt "def " --suffix "(self):" --html steps.html
"""

import itertools
import json
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from longzoo.files import claim, write_file, write_json
from longzoo.models.base import LanguageModel
from longzoo.models.d3pm import D3PM, Template, denoise
from longzoo.models.generation import LogitFilter, Tokens, require_room, row_generators, stream
from longzoo.models.limits import MAX_BATCH, MAX_LENGTH
from longzoo.train.papers.d3pm.pages import denoising_page
from longzoo.utils.cli import script
from longzoo.utils.command_line import parse
from longzoo.utils.data.chat import Chat
from longzoo.utils.data.text import as_document, read_text
from longzoo.utils.errors import UserError
from longzoo.utils.flags import flag, setting
from longzoo.utils.generation import Reply, chat_prompt, encode_prompt, endings, extend, open_chat
from longzoo.utils.generation_settings import GenerationSettings
from longzoo.utils.inference import banned_ids, require_extension
from longzoo.utils.text import encodable, printable, without_surrogates
from longzoo.utils.tokenizer import Tokenizer

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Settings(GenerationSettings):
    """Generate text with any model."""

    prompt: tuple[str, ...] = ()
    """Texts to continue, as one batch. Write --prompt=TEXT for one that starts with a dash."""
    prompt_file: tuple[Path, ...] = ()
    """Text files to continue, of any length. They are read in slices, less newlines at either end."""
    chat: bool = False
    """Give each prompt to the chat template as a user's message, and print only the answer."""
    num_samples: int = setting(1, at_least=1, at_most=MAX_BATCH)
    """Continuations of each prompt."""
    max_new_tokens: int | None = setting(None, at_least=1, at_most=MAX_LENGTH)
    """Default: 256, or for a diffusion model what is left of the length that it was trained at."""
    ignore_eos: bool = False
    """Go on past the end token and the model's stop strings."""
    steps: int | None = None
    """Diffusion: network calls, from 1 to the model's timesteps (the default)."""
    suffix: str | None = None
    """Diffusion: text that follows the new tokens, which then fill a gap."""
    html: Path | None = None
    """Diffusion: write a page that shows the text emerging."""
    stride: int | None = setting(None, at_least=1)
    """Diffusion: steps between the page's frames. Default: enough for 50 frames."""
    output_file: Path | None = None
    """Also write the continuations here, unescaped: .jsonl or .json with their ids, or .txt."""


@dataclass(frozen=True)
class Prompt:
    shown: str
    ids: Tokens


def read_prompts(settings: Settings, model: LanguageModel, tokenizer: Tokenizer, chat: Chat | None) -> list[Prompt]:
    texts = settings.prompt if settings.prompt or settings.prompt_file else [""]
    if chat:
        system = [{"role": "system", "content": _readable(settings.system, tokenizer)}] if settings.system else []
        contents = [_readable(text, tokenizer) for text in texts]
        contents += ["".join(_read_prompt_file(path)) for path in settings.prompt_file]
        rendered = (chat_prompt(chat, [*system, {"role": "user", "content": content}]) for content in contents)
        prompts = [Prompt("", _encode_long([text], tokenizer, [])) for text in rendered]
    else:
        prompts = [Prompt(text, encode_prompt(_readable(text, tokenizer), tokenizer, model)) for text in texts]
        head = tokenizer.prompt_start if model.causal else []
        prompts += [Prompt("", _encode_long(_read_prompt_file(path), tokenizer, head)) for path in settings.prompt_file]
    return [prompt for prompt in prompts for _ in range(settings.num_samples)]


def _readable(text: str, tokenizer: Tokenizer) -> str:
    return text if tokenizer.is_bytes else without_surrogates(text)


def _read_prompt_file(path: Path) -> Iterator[str]:
    # A document's last part is its closing newline, which editors add unasked.
    parts = (part for part, _ in itertools.pairwise(as_document(read_text(path))))
    if (first := next(parts, None)) is None:
        raise UserError(f"--prompt-file {path} holds no text")
    return itertools.chain([first], parts)


def _encode_long(parts: Iterable[str], tokenizer: Tokenizer, head: list[int]) -> Tokens:
    """The ids stay in a temporary file that is mapped into memory."""
    dtype = np.min_scalar_type(tokenizer.vocab_size - 1)
    with tempfile.TemporaryFile() as file:
        file.write(np.array(head, dtype).tobytes())
        for piece in tokenizer.encode_stream(parts):
            file.write(piece.astype(dtype).tobytes())
        file.flush()
        return np.memmap(file, dtype, "r") if file.tell() else []


def continue_left_to_right(
    settings: Settings, model: LanguageModel, tokenizer: Tokenizer, prompts: Sequence[Prompt], end_ids: list[int]
) -> Iterator[list[int | None]]:
    for name in ("steps", "suffix", "html", "stride"):
        if getattr(settings, name) is not None:
            raise UserError(f"{flag(name)} is for diffusion models; {model.family} generates from left to right")
    if settings.ignore_eos and settings.max_new_tokens:
        require_room(model, len(prompts), settings.max_new_tokens)
    room = 256 if model.max_length is None else max(1, model.max_length + 1 - max(len(p.ids) for p in prompts))
    return stream(
        model,
        [prompt.ids for prompt in prompts],
        min(256, room) if settings.max_new_tokens is None else settings.max_new_tokens,
        seed=settings.seed,
        eos_id=None if settings.ignore_eos else end_ids,
        banned_ids=banned_ids(tokenizer, model) - {*end_ids},
        slice_length=settings.slice_length,
        **settings.sampling(model),
    )


def fill_by_diffusion(
    settings: Settings, model: D3PM, tokenizer: Tokenizer, prompts: Sequence[Prompt]
) -> Iterator[list[int | None]]:
    options = settings.sampling(model)
    if options.pop("repetition_penalty", 1) != 1:
        raise UserError(
            f"--repetition-penalty is for models that generate from left to right, and not a {model.family}"
        )
    suffix, trained = tokenizer.encode(_readable(settings.suffix or "", tokenizer)), model.config.seq_length
    known = max(len(prompt.ids) for prompt in prompts) + len(suffix)
    gap = trained - known if settings.max_new_tokens is None else settings.max_new_tokens
    if gap < 1:
        raise UserError(
            f"the given text fills the {trained} tokens that the model was trained at; set --max-new-tokens"
        )
    if known + gap > trained:
        print(
            f"note: {known + gap:,} tokens is longer than the {trained} that the model was trained at", file=sys.stderr
        )
    require_room(model, len(prompts), known + gap)
    steps = len(model.process.grid(settings.steps)) - 1
    stride = settings.stride or -(-steps // 50)
    ids_filter = LogitFilter(model, banned_ids=banned_ids(tokenizer, model), **options)
    templates = [Template(prompt.ids, gap, suffix) for prompt in prompts]
    chain = denoise(model, templates, row_generators(settings.seed, len(prompts)), steps, ids_filter)
    frames = [frame for step, frame in enumerate(chain) if step % stride == 0 or step == steps]
    if settings.html:
        page = denoising_page(f"{settings.model}, {steps} steps", frames, tokenizer, model.process.mask_id)
        write_file(settings.html, page)
    for position in range(gap):
        yield [row[len(prompt.ids) + position] for row, prompt in zip(frames[-1][1], prompts, strict=True)]


def show(columns: Iterator[list[int | None]], prompts: Sequence[Prompt], replies: Sequence[Reply], suffix: str) -> None:
    """Fill `replies` from `columns`. Print the first as it grows and the others at the end."""

    def write(text: str) -> None:
        print(encodable(printable(text)), end="", flush=True)

    def opening(row: int) -> str:
        return (f"--- {row + 1} of {len(prompts)} ---\n" if len(prompts) > 1 else "") + prompts[row].shown

    unwritten = opening(0)  # until the request has proved valid
    for new in extend(replies, columns):
        write(unwritten + new[0])
        unwritten = ""
    write(suffix + "\n")
    for index in range(1, len(replies)):
        write(opening(index) + replies[index].text + suffix + "\n")


def write_samples(file: Path, replies: Sequence[Reply]) -> None:
    records = [{"format_version": FORMAT_VERSION, "text": reply.text, "ids": reply.ids} for reply in replies]
    match file.suffix.lower():
        case ".json":
            write_json(file, records)
        case ".txt":
            write_file(file, "".join(f"{record['text']}\n" for record in records))
        case _:
            write_file(file, "".join(json.dumps(record) + "\n" for record in records))


@script
def main(argv: Sequence[str] | None = None) -> None:
    settings = parse(Settings, argv, aliases={"m": "model"})
    require_extension(settings, "html", ".html", ".htm")
    require_extension(settings, "output_file", ".jsonl", ".ndjson", ".json", ".txt")
    claim(settings.html, settings.output_file, inputs=settings.prompt_file)
    for name in ("system", "chat_template"):
        if getattr(settings, name) is not None and not settings.chat:
            raise UserError(f"{flag(name)} has no effect without --chat")
    if settings.chat and not (settings.prompt or settings.prompt_file):
        raise UserError("--chat needs a message in --prompt or --prompt-file; for a conversation, run longzoo chat")
    model, tokenizer = settings.open_model()
    chat = open_chat(model, tokenizer, settings.chat_template) if settings.chat else None
    prompts = read_prompts(settings, model, tokenizer, chat)
    end_ids, stops = endings(model, tokenizer, chat)
    if settings.seed is None:
        torch.seed()
    if isinstance(model, D3PM):
        columns = fill_by_diffusion(settings, model, tokenizer, prompts)
    else:
        columns = continue_left_to_right(settings, model, tokenizer, prompts, end_ids)
    replies = [Reply(tokenizer, () if settings.ignore_eos else stops, starts_text=settings.chat) for _ in prompts]
    show(columns, prompts, replies, settings.suffix or "")
    if settings.output_file:
        write_samples(settings.output_file, replies)


if __name__ == "__main__":
    main()
