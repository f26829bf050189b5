"""The flags of train/d3pm.py."""

import dataclasses
import math
from typing import ClassVar

from ....models.d3pm.process import Chain, Objective, ReverseForm, Schedule
from ...trainer import ModelSettings


@dataclasses.dataclass(kw_only=True)
class Settings(ModelSettings):
    """Train D3PM, a byte-level discrete diffusion language model."""

    dim: int | None = None
    """This flag and the next six override the model's config."""
    n_layers: int | None = None
    n_heads: int | None = None
    chain: Chain | None = None
    """Noise redraws a byte (uniform) or masks it (absorbing)."""
    schedule: Schedule | None = None
    """Default: cosine for the uniform chain, linear for the absorbing one."""
    timesteps: int | None = None
    reverse_form: ReverseForm | None = None
    """joint is the paper's, and is right only for a model trained on the bound."""
    loss: Objective | None = None
    """hybrid is bound + c·CE; original is CE + c·(one step's KL). Default: ce if uniform, hybrid if absorbing."""
    hybrid_loss_coeff: float | None = None
    """c. Default: 0.01 for hybrid, 0.001 for original."""
    num_train_epochs: int | None = None
    """Passes over the data, each in an order of its own."""
    sample_every: int = 600
    """Updates between samples, which are also drawn at the end; 0 draws none."""
    num_samples: int = 16
    sample_steps: int | None = None
    """Network calls per sample. Default: the timesteps."""

    free: ClassVar[frozenset[str]] = ModelSettings.free | {"sample_every", "num_samples", "sample_steps"}

    def check(self) -> None:
        super().check()
        self.require_positive("num_train_epochs", "num_samples", "sample_steps")
        self.require_between(1, 2**16, "num_samples")
        self.require_between(0, math.inf, "hybrid_loss_coeff", "sample_every")
