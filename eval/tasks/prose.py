"""The passkey task in plain words: a number hidden among dull sentences, for models that were not trained on it."""

from typing import NamedTuple

import numpy as np

from ...models.base import LanguageModel
from ...models.generation import generate
from ...utils.errors import UserError
from ...utils.tokenizer import Tokenizer

INSTRUCTION = "One useful fact is buried in the dull text below. Find it and remember it, because you will be asked."
FILLER = ("The kettle is warm.", "The door is shut.", "The road is long.", "The cat is asleep.", "The day goes on.")
FACT = "The passkey is {key}. Keep it in mind: {key} is the passkey."
QUESTION = "What is the passkey? The passkey is"


class Prompt(NamedTuple):
    ids: list[int]
    key: str
    answer_length: int  # tokens, the leading space included


def write_prompt(tokenizer: Tokenizer, length: int, depth: float, rng: np.random.Generator) -> Prompt:
    """Five lines of about `length` tokens, with whole sentences of filler before and after the fact."""
    key = str(rng.integers(1, 50_000))

    def text(sentences: int) -> str:
        before = round(depth * sentences)
        first, second = (" ".join(FILLER[i % len(FILLER)] for i in range(n)) for n in (before, sentences - before))
        return "\n".join((INSTRUCTION, first, FACT.format(key=key), second, QUESTION))

    start = tokenizer.prompt_start
    fixed = len(start + tokenizer.encode(text(0)))
    if fixed > length:
        raise UserError(f"the instruction, needle and question take {fixed} tokens and cannot fit in {length}")
    per_sentence = len(tokenizer.encode(" " + " ".join(FILLER))) / len(FILLER)
    ids = start + tokenizer.encode(text(int((length - fixed) / per_sentence)))
    return Prompt(ids, key, len(tokenizer.encode(f"{QUESTION} {key}")) - len(tokenizer.encode(QUESTION)))


def recalls(model: LanguageModel, tokenizer: Tokenizer, prompts: list[Prompt], slice_length: int) -> list[bool]:
    """Whether greedy decoding of as many tokens as the key has gives the key, white space aside."""
    most = max(prompt.answer_length for prompt in prompts)
    replies = generate(model, [prompt.ids for prompt in prompts], most, temperature=0, slice_length=slice_length)
    return [
        tokenizer.decode(reply[: prompt.answer_length]).strip() == prompt.key
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
