"""Train Mamba on consecutive windows of text, each starting from the state that the last one ended in."""

import math
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from longzoo.kernels.runtime import default_backend
from longzoo.models.config import in_own_keys
from longzoo.models.loading import find_source
from longzoo.models.plan import ModelPlan
from longzoo.train import lm
from longzoo.train.trainer import train
from longzoo.train.trainer.starting_model import find_start, plan_start
from longzoo.utils.data import Corpus, load_corpora
from longzoo.utils.errors import UserError
from longzoo.utils.flags import setting
from longzoo.utils.tokenizer import choose_tokenizer

SIZES = ("d_model", "n_layer", "d_state")
LONGEST_WINDOW = 4096  # that a dataset's rows give. The 2.8B model fits it on an 80 GB GPU
_ROW_LENGTHS = {  # of the original's datasets, for a dry run, which reads no data
    ("PY007/tokenized_slim6B_train_neox_1024",): 1024,
    ("emozilla/pg_books-tokenized-bos-eos-chunked-65536",): 65_536,
}
_CARRIED = dict(initial_state="carried", eval_windows=64)


@dataclass(kw_only=True)
class Settings(lm.TextSettings):
    """Train Mamba with carried state. With no flags: a small byte-level model, in about three minutes."""

    model_type: Literal["mamba", "mamba2"] = "mamba"
    """The kind of model, without --model."""
    d_model: int = setting(128, at_least=1)
    """Its width. Beside --model, this flag and the next two change that model's."""
    n_layer: int = setting(4, at_least=1)
    """Its depth."""
    d_state: int = setting(16, at_least=1)
    """Its state size."""
    delta_ratio: float | None = setting(None, above=0)
    """Multiplies every step size, and is saved in the model's config."""
    window_from_rows: bool = setting(False, may_change=True)
    """Unless --seq-length is given, an update reads a pre-tokenized dataset's row, in windows of at most 4,096."""
    log_loss: Path | None = setting(None, may_change=True, kept_by="resume")
    """A file that gets each update's loss, one per line."""
    debug: bool = setting(False, may_change=True)
    """A trial run: at most 5 updates and a short validation."""


class MambaInfinite(lm.TextModelling[Settings]):
    name = "mamba_infinite"
    settings_class = Settings
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "demo": dict(
            seq_length=256, global_batch_size=16, micro_batch_size=16, max_steps=1600, **_CARRIED,
            learning_rate=6e-3, warmup_steps=50, min_lr_ratio=0.02, weight_decay=0.05, eval_every=800, save_every=200,
        ),
        "paper": dict(
            model="state-spaces/mamba-2.8b-slimpj", data=("PY007/tokenized_slim6B_train_neox_1024",),
            seq_length=1024, window_from_rows=True, micro_batch_size=1, accumulation_steps=8, max_steps=400,
            learning_rate=2e-5, warmup_steps=20, lr_schedule="linear", beta2=0.999, weight_decay=0.01, num_proc=32,
            strategy="fsdp", eval_every=100, save_every=100, eval_tokens=2**20, epochs=1, **_CARRIED,
            reset_schedule="doubling",
        ),
    }  # fmt: skip
    aliases: ClassVar[Mapping[str, str]] = {
        "batch-size": "micro_batch_size",
        "gradient-accumulate-every": "accumulation_steps",
        "max-train-steps": "max_steps",
        "dataset": "data",
    }
    model_flags = ("model",)
    batch_follows_ranks = True

    @classmethod
    def adjust(cls, s: Any, given: Collection[str]) -> Any:
        s = super().adjust(s, given)
        if s.model is not None and {"model_type", *SIZES} & {*given}:
            source = find_start(s, weights=False)
            if "model_type" in given and s.model_type != source.model_class.family:
                raise UserError(f"--model-type is {s.model_type}, but --model is a {source.model_class.family} model")
            sizes = sized(source.config, **{name: getattr(s, name) for name in SIZES if name in given})
            s = replace(s, set=(*(f"{key}={size}" for key, size in sizes.items()), *s.set))
        if s.debug:
            folder = s.folder if "output_dir" in given else s.folder.with_name(f"{s.folder.name}-debug")
            s = replace(s, output_dir=folder, max_steps=min(s.max_steps or 5, 5), eval_windows=2, eval_tokens=4096)
            s = replace(s, max_tokens=None, max_flops=None, sample_tokens=min(s.sample_tokens, 32))
        return replace(s, window_from_rows=s.window_from_rows and "seq_length" not in given)

    @classmethod
    def fresh_defaults(cls, s: Any) -> dict[str, Any]:
        defaults = super().fresh_defaults(s) if s.model else {"tokenizer": s.tokenizer or "bytes"}
        if s.preset == "demo" and s.device_kind == "cpu" and default_backend("cpu") == "reference":
            defaults |= {"max_steps": 100, "eval_tokens": 2**16}  # a short demo, as each step is slow
        if s.window_from_rows and s.dry_run:
            defaults |= _windows(_ROW_LENGTHS.get(s.data, s.seq_length), s)
            if s.data not in _ROW_LENGTHS:
                remedy = f"--seq-length {LONGEST_WINDOW} shows the longest"
                print(f"warning: pre-tokenized rows in --data would set another window; {remedy}", file=sys.stderr)
        elif s.window_from_rows:
            model = starting_model(replace(s, from_scratch=True, tokenizer=defaults["tokenizer"])).model
            corpus = load_corpora(s, choose_tokenizer(defaults["tokenizer"], model), vocab_size=model.vocab_size)[0]
            defaults |= _windows(common_row_length(corpus.whole()) or s.seq_length, s)
        return defaults

    def unused_settings(self) -> Collection[str]:
        return ("model_type", *SIZES) if self.settings.model or self.settings.set else ()

    def plan_model(self) -> ModelPlan:
        return starting_model(self.settings)

    def load_data(self) -> None:
        super().load_data()
        if self.settings.log_loss:
            self.tracker.copy_losses_to(self.settings.log_loss)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        super().log(step, {**metrics, "ppl": math.inf if metrics["loss"] > 709 else math.exp(metrics["loss"])})


def _windows(row: int, s: Settings) -> dict[str, int]:
    """Windows that fit a GPU, with the gradient of the whole row."""
    count = 1 if s.bptt_windows > 1 else -(-row // LONGEST_WINDOW)
    return {"seq_length": -(-row // count), "bptt_windows": count * s.bptt_windows}


def starting_model(s: Settings) -> ModelPlan:
    changes: dict[str, Any] = {} if s.delta_ratio is None else {"delta_ratio": s.delta_ratio}
    if s.model is not None:
        return plan_start(s, **changes)
    source = find_source(f"{s.model_type}-tiny")
    return plan_start(s, source, **sized(source.config, **{name: getattr(s, name) for name in SIZES}) | changes)


def sized(config: Any, **sizes: int) -> dict[str, Any]:
    """The size flags as keys of `config`. Mamba-2 has other names for them."""
    own = {"state_size" if key == "d_state" and not hasattr(config, key) else key: size for key, size in sizes.items()}
    return in_own_keys(config, own)


def common_row_length(corpus: Corpus) -> int | None:
    """The length of a pre-tokenized dataset's rows, if it has several and they look alike."""
    if corpus.is_text or corpus.document_count < 3:
        return None
    length = corpus.document_span(0)[1]
    last = corpus.document_count - 1
    return length if all(corpus.document_span(row)[0] == row * length for row in (2, last // 2, last)) else None


def main(argv: Sequence[str] | None = None) -> None:
    train(MambaInfinite, argv)


if __name__ == "__main__":
    main()
