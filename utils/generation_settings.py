"""The flags that `generate` and `chat` share."""

from dataclasses import dataclass
from typing import Any

import torch

from ..models.base import LanguageModel
from .flags import setting
from .inference import SAMPLING, Dtype, open_model, sampling_options
from .tokenizer import Tokenizer

_SAMPLING, _MODEL = "Sampling", "The model"


@dataclass(frozen=True, kw_only=True)
class GenerationSettings:
    model: str
    """A model folder, a run, a checkpoint or a hub id."""
    system: str | None = None
    """A system message to open the conversation with. Default: what the chat template adds."""
    chat_template: str | None = None
    """chatml, or a file that holds a Jinja template. Default: the model's own."""

    temperature: float | None = setting(None, _SAMPLING)
    """0 is greedy. Default: as in the model's generation_config.json, like the next four, or else 1."""
    top_k: int | None = setting(None, _SAMPLING)
    """Draw from this many of the likeliest tokens."""
    top_p: float | None = setting(None, _SAMPLING)
    """Draw from the fewest tokens whose probabilities reach this sum."""
    min_p: float | None = setting(None, _SAMPLING)
    """Draw from the tokens that are at least this share as likely as the likeliest."""
    repetition_penalty: float | None = setting(None, _SAMPLING)
    """Above 1, make tokens that the text already holds less likely."""
    seed: int | None = setting(None, _SAMPLING, at_least=0)
    """The same seed gives the same text. Default: a new one each time."""

    tokenizer: str | None = setting(None, _MODEL)
    """Default: the model's own."""
    delta_ratio: float | None = setting(None, _MODEL)
    """Scale the step size of a Mamba."""
    slice_length: int = setting(4096, _MODEL)
    """Tokens of a prompt that the model reads at once."""
    device: str | None = setting(None, _MODEL)
    """Default: a GPU if there is one."""
    dtype: Dtype = setting("float32", _MODEL)
    """Of the weights. On a CPU int8 is the fastest, and it runs only there."""

    def open_model(self) -> tuple[LanguageModel, Tokenizer]:
        overrides = {} if self.delta_ratio is None else {"delta_ratio": self.delta_ratio}
        return open_model(self.model, self.tokenizer, self.device, getattr(torch, self.dtype), **overrides)

    def sampling(self, model: LanguageModel) -> dict[str, Any]:
        return sampling_options(model, {name: value for name in SAMPLING if (value := getattr(self, name)) is not None})
