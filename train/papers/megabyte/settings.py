"""The flags of train/megabyte.py."""

import dataclasses
from pathlib import Path
from typing import Literal

from ....utils.errors import UserError
from ....utils.flags import Needs, setting
from ...trainer import ModelSettings

_ADAFACTOR = Needs("optimizer", "adafactor")


@dataclasses.dataclass(kw_only=True)
class Settings(ModelSettings):
    """Train MEGABYTE. With --data-format raw, any file's bytes are a corpus."""

    variant: Literal["alibi", "paper"] | None = None
    """ALiBi, or the paper's learned positions. Default: the model's own."""
    load_dataset_from_disk: str | None = setting(None, may_change=True)
    """A saved Hugging Face dataset, which wins over --data."""
    epochs: int | None = setting(None, at_least=1, may_change=True)
    """Passes over the data. Default: as many as --max-steps takes, or else one."""
    shuffle: bool = True
    """Read each epoch's blocks in a new random order."""
    document_resets: bool | None = None
    """Start each document from the zero state, in validation too. Default: if the data has loss masks."""
    length_extrapolation_eval: bool = setting(False, may_change=True)
    """Also validate at 2 and 8 times --seq-length."""
    save: Path | None = setting(None, may_change=True, kept_by="resume")
    """A folder for the final model. It is the run folder too, unless --output-dir is given."""
    gpu: bool = setting(False, may_change=True)
    """Has no effect, as in the original. See --device."""

    optimizer: Literal["adamw", "muon", "adafactor", "sgd"] = "adafactor"
    """All but Adafactor follow --learning-rate and its schedule."""
    relative_step: bool = setting(True, needs=_ADAFACTOR)
    """Adafactor: take min(0.01, 1/√step) as the rate. Giving --learning-rate turns this off."""
    warmup_init: bool = setting(False, needs=_ADAFACTOR)
    """Adafactor: take min(step/10⁶, 1/√step) instead."""
    scale_parameter: bool = setting(True, needs=_ADAFACTOR)
    """Adafactor: multiply the rate by each tensor's RMS."""
    clip_threshold: float = setting(1.0, above=0, needs=_ADAFACTOR)
    """Adafactor: limit on the RMS of each tensor's update."""
    momentum: float | None = setting(None, at_least=0, at_most=0.9999, needs=_ADAFACTOR, on_branch="new optimizer")
    """Adafactor: the decay of a moving average of updates (its beta1). Default: none is kept."""
    dynamic_weight_decay: bool = setting(True, needs=_ADAFACTOR)
    """Adafactor: add the square of the step size to --weight-decay."""

    def check(self) -> None:
        super().check()
        if self.data_weights and not self.shuffle:
            raise UserError("--data-weights needs --shuffle, or the sources would be read one after another")
        if self.warmup_init and not self.relative_step:
            raise UserError("--warmup-init needs --relative-step; with --learning-rate, use --warmup-steps")

    @property
    def eval_lengths(self) -> list[int]:
        return [self.seq_length * times for times in ((1, 2, 8) if self.length_extrapolation_eval else (1,))]

    @property
    def epoch_limit(self) -> int | None:
        return self.epochs or (None if self.max_steps else 1)
