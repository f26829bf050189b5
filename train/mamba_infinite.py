"""Train Mamba on consecutive windows of text, each starting from the state that the last one ended in."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from torch import Tensor

from longzoo.kernels.runtime import default_backend
from longzoo.models.base import LanguageModel
from longzoo.models.loading import ModelPlan
from longzoo.utils.bptt import backward_windows
from longzoo.utils.carried import report, states
from longzoo.utils.carried.lanes import Lanes, common_row_length
from longzoo.utils.carried.starting_model import ModelSettings, plan_starting_model
from longzoo.utils.errors import UserError
from longzoo.utils.training import Batch, Engine, Loss, Recipe, train
from longzoo.utils.training.validation import tile


@dataclass(kw_only=True)
class Settings(ModelSettings):
    """Train Mamba with carried state. With no flags: a small byte-level model, in about three minutes."""

    window_from_rows: bool = False
    """Unless --seq-length is given, a pre-tokenized dataset's row length is the window."""
    bptt_windows: int = 1
    """Windows per update. The gradient is exact across them, in the memory of one."""
    initial_state: Literal["carried", "zero", "passed", "noise"] = "carried"
    """What an update starts from: the lane's own state, zero, another lane's, or noise fitted to the final states."""
    reset_schedule: states.ResetSchedule = "doubling"
    """When a carried state is zeroed: before updates 0, 2, 4, 8, ...; never; at an interval; or always."""
    reset_interval: int = 64
    """Updates between resets. Giving it selects --reset-schedule interval."""
    state_dropout: float = 0.1
    """The chance that a passed state is zeroed."""
    noise_momentum: float = 0.1
    """The weight of the past in the noise's running mean and variance."""
    document_resets: bool = False
    """Also zero the state where a document starts."""
    epochs: int | None = 1
    """The most passes over the data; None sets no limit."""
    eval_windows: int = 64
    """Validation and the plot by position carry the state over this many windows."""
    sample_tokens: int = 400
    """The length of the closing sample."""
    log_loss: Path | None = None
    """A file that gets each update's loss, one per line."""
    debug: bool = False
    """A trial run: at most 5 updates and a short validation."""

    free = ModelSettings.free | {"epochs", "eval_windows", "sample_tokens", "log_loss", "debug", "window_from_rows"}

    def check(self) -> None:
        super().check()
        self.require_positive("bptt_windows", "reset_interval", "epochs", "eval_windows")
        self.require_between(0, 1, "state_dropout", "noise_momentum")
        self.require_between(0, math.inf, "sample_tokens")


class MambaInfinite(Recipe[Settings]):
    name = "mamba_infinite"
    settings_class = Settings
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "demo": dict(
            seq_length=256, global_batch_size=16, micro_batch_size=16, max_steps=1600, epochs=None,
            learning_rate=6e-3, warmup_steps=50, min_lr_ratio=0.02, weight_decay=0.05, eval_every=800, save_every=200,
        ),
        "paper": dict(
            model="state-spaces/mamba-2.8b-slimpj", data=("emozilla/pg_books-tokenized-bos-eos-chunked-65536",),
            seq_length=1024, window_from_rows=True, micro_batch_size=1, accumulation_steps=8, max_steps=400,
            learning_rate=2e-5, warmup_steps=20, lr_schedule="linear", beta2=0.999, weight_decay=0.01, num_proc=32,
            strategy="fsdp", eval_every=100, save_every=100, eval_tokens=2**20,
        ),
    }  # fmt: skip
    aliases: ClassVar[Mapping[str, str]] = {
        "batch-size": "micro_batch_size",
        "gradient-accumulate-every": "accumulation_steps",
        "max-train-steps": "max_steps",
        "dataset": "data",
    }
    model_flags = ("model",)

    @classmethod
    def adjust(cls, s: Settings, given: Collection[str]) -> Settings:
        if "reset_interval" in given and "reset_schedule" not in given:
            s = dataclasses.replace(s, reset_schedule="interval")
        on_reference = s.device_kind == "cpu" and default_backend("cpu") == "reference"
        if s.preset == "demo" and "max_steps" not in given and on_reference:  # a short demo, as each step is slow
            s = dataclasses.replace(s, max_steps=100, eval_tokens=s.eval_tokens or 2**16)
        if s.debug:
            folder = s.folder if "output_dir" in given else s.folder.with_name(f"{s.folder.name}-debug")
            s = dataclasses.replace(s, max_steps=min(s.max_steps or 5, 5), eval_windows=2, eval_tokens=4096)
            s = dataclasses.replace(s, output_dir=folder, sample_tokens=min(s.sample_tokens, 32))
        return dataclasses.replace(s, window_from_rows=s.window_from_rows and "seq_length" not in given)

    def plan_model(self) -> ModelPlan:
        return plan_starting_model(self.settings)

    @property
    def row_length(self) -> int:
        return self.settings.seq_length * self.settings.bptt_windows

    def load_data(self) -> None:
        s = self.settings
        if s.initial_state == "passed" and s.rows_per_step < 2:
            raise UserError("--initial-state passed needs another row to pass from: raise --global-batch-size")
        super().load_data()
        if s.window_from_rows:
            s.seq_length = common_row_length(self.train_data) or s.seq_length
        self.lanes = Lanes(self.train_data, s.rows_per_step, self.row_length)
        if s.log_loss:
            self.tracker.copy_losses_to(s.log_loss)

    def available_steps(self) -> int | None:
        if self.settings.epochs is None and self.lanes.updates:
            return None
        return self.lanes.updates * (self.settings.epochs or 0)

    def batch(self, step: int, rows: range) -> Batch:
        s = self.settings
        # To pass states between unrelated rows, the text moves on by one row each update while the states stay.
        shift = step - 1 if s.initial_state == "passed" else 0
        return self.lanes.read(step - 1, [(row + shift) % s.rows_per_step for row in rows], s.document_resets)

    def new_carry(self, rows: int) -> Any:
        return self.plan.model.zero_state(rows, self.device)  # type: ignore[operator]

    def carry_in(self, step: int, rows: range, carry: Any) -> Any:
        s, update = self.settings, step - 1
        if s.initial_state == "passed":
            return states.zero_rows(carry, [self.rng(step, row).random() < s.state_dropout for row in rows])
        if s.initial_state == "noise" and self.memory:
            return states.draw_noise(self.memory["moments"], carry, rows, lambda row: self.rng(step, row))
        continues = update % self.lanes.updates and not states.resets_before(update, s.reset_schedule, s.reset_interval)
        return carry if s.initial_state == "carried" and continues else self.new_carry(len(rows))

    def backward_passes(self) -> int:
        return self.settings.bptt_windows

    def backpropagate(self, engine: Engine, batch: Batch, carry: Any, scale: float) -> Loss:
        rows = (batch.input_ids, batch.targets, self.settings.seq_length, carry)
        output = backward_windows(engine.model, *rows, reset=batch.reset, scale=scale, backward=engine.backward)
        assert isinstance(output.loss_sum, Tensor) and isinstance(output.count, Tensor)
        return Loss(output.loss_sum, output.count, output.state)

    def after_update(self, step: int, engine: Engine, carry: Any) -> Mapping[str, float]:
        s = self.settings
        if s.initial_state == "noise":
            self.memory["moments"] = states.fit_noise(self.memory.get("moments"), carry, self.ranks, s.noise_momentum)
        if step == self.lanes.updates < self.total_steps:
            self.say(f"The data ran out after step {step}; the lanes start over, as they will every {step} steps")
        return {f"state_norm_{layer}": norm for layer, norm in enumerate(states.state_norms(carry, self.ranks))}

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        super().log(step, {**metrics, "ppl": math.inf if metrics["loss"] > 709 else math.exp(metrics["loss"])})

    def evaluate(self, step: int, model: LanguageModel) -> Mapping[str, float]:
        s = self.settings
        return self.held_out(model, s.seq_length * s.eval_windows, s.document_resets)

    def finish(self, load: Callable[[], LanguageModel]) -> None:
        s, valid = self.settings, self.valid_data
        if len(valid) < 2:
            return
        model = load()
        length = s.seq_length * s.eval_windows
        report.plot_loss_by_position(
            s.folder, model, tile(valid, length, 16 * length, s.document_resets), self.tokenizer, s.seq_length
        )
        if s.sample_tokens and self.tokenizer.reads_text:
            self.say(f"Sample:\n{report.sample_text(model, valid, self.tokenizer, s.sample_tokens, s.seed)}\n")


def main(argv: Sequence[str] | None = None) -> None:
    train(MambaInfinite, argv)


if __name__ == "__main__":
    main()
