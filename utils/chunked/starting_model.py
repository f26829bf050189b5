"""The Llama that a chunked run starts from."""

from pathlib import Path
from typing import Any

from ...models.llama import PRESETS
from ...models.loading import ModelPlan, plan_model
from ..data import DataSettings
from ..data.chunk_files import chunks_home, find_chunk_files, read_manifest
from ..errors import UserError
from ..tokenizer import ByteTokenizer, load_tokenizer


def plan_llama(source: str, settings: DataSettings, *, weights: bool, vocab_size: int | None) -> ModelPlan:
    """A preset's vocabulary follows the tokenizer. Also settles `settings.tokenizer` for a model without one."""
    weights = weights and not source.lower().endswith(".json")
    overrides: dict[str, Any] = {"vocab_size": vocab_size} if vocab_size else {}
    plan = plan_model(source, weights=weights, **overrides)
    if plan.model.family != "llama":
        raise UserError(f"--model {source} is a {plan.model.family} model; this script trains llama")
    if settings.tokenizer is None and not plan.model.tokenizer_files:
        files = find_chunk_files(settings)
        if files and read_manifest(chunks_home(files)).get("tokenizer"):
            settings.tokenizer = str(chunks_home(files) / "tokenizer")
        elif plan.model.vocab_size == ByteTokenizer().vocab_size:
            settings.tokenizer = "bytes"
    if settings.tokenizer is None or source not in PRESETS or Path(source).exists():
        return plan
    tokenizer = load_tokenizer(settings.tokenizer)
    own = {"vocab_size": tokenizer.vocab_size, "bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
    if tokenizer.vocab_size != PRESETS[source].vocab_size:
        own["pad_token_id"] = None  # the preset's would be an ordinary token here, and its embedding would not learn
    overrides = own | overrides
    return plan_model(source, **overrides)
