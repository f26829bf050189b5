"""The flags of train/megabyte.py."""

import dataclasses
from pathlib import Path
from typing import ClassVar, Literal

from ....utils.errors import UserError
from ...trainer import ModelSettings


@dataclasses.dataclass(kw_only=True)
class Settings(ModelSettings):
    """Train MEGABYTE. With --data-format raw, any file's bytes are a corpus."""

    variant: Literal["alibi", "paper"] | None = None
    """ALiBi, or the paper's learned positions. Default: the model's own."""
    load_dataset_from_disk: str | None = None
    """A saved Hugging Face dataset, which wins over --data."""
    epochs: int | None = None
    """Passes over the data. Default: as many as --max-steps takes, or else one."""
    shuffle: bool = True
    """Read each epoch's blocks in a new random order."""
    length_extrapolation_eval: bool = False
    """Also validate at 2 and 8 times --seq-length."""
    save: Path | None = None
    """A folder for the final model. It is the run folder too, unless --output-dir is given."""
    gpu: bool = False
    """Has no effect, as in the original. See --device."""

    optimizer: Literal["adamw", "muon", "adafactor", "sgd"] = "adafactor"
    """All but Adafactor follow --learning-rate and its schedule."""
    relative_step: bool = True
    """Adafactor: take min(0.01, 1/√step) as the rate. Giving --learning-rate turns this off."""
    warmup_init: bool = False
    """Adafactor: take min(step/10⁶, 1/√step) instead."""
    scale_parameter: bool = True
    """Adafactor: multiply the rate by each tensor's RMS."""
    clip_threshold: float = 1.0
    """Adafactor: limit on the RMS of each tensor's update."""
    momentum: float | None = None
    """Adafactor: the decay of a moving average of updates (its beta1). Default: none is kept."""
    dynamic_weight_decay: bool = True
    """Adafactor: add the square of the step size to --weight-decay."""

    free: ClassVar[frozenset[str]] = ModelSettings.free.union(
        ("load_dataset_from_disk", "epochs", "length_extrapolation_eval", "save", "gpu")
    )
    own = ModelSettings.own | {"save"}
    picks_optimizer = ("optimizer", "momentum")

    def check(self) -> None:
        super().check()
        self.require_positive("epochs", "clip_threshold")
        self.require_between(0, 0.9999, "momentum")
        if self.warmup_init and not self.relative_step:
            raise UserError("--warmup-init needs --relative-step; with --learning-rate, use --warmup-steps")

    @property
    def eval_lengths(self) -> list[int]:
        return [self.seq_length * times for times in ((1, 2, 8) if self.length_extrapolation_eval else (1,))]

    @property
    def epoch_limit(self) -> int | None:
        return self.epochs or (None if self.max_steps else 1)
