"""The flags of train/d3pm.py."""

import dataclasses

from ....models.d3pm.process import Chain, Objective, ReverseForm, Schedule
from ....utils.flags import setting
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
    hybrid_loss_coeff: float | None = setting(None, at_least=0)
    """c. Default: 0.01 for hybrid, 0.001 for original."""
    num_train_epochs: int | None = setting(None, at_least=1)
    """Passes over the data, each in an order of its own."""
    sample_every: int = setting(600, at_least=0, may_change=True)
    """Updates between samples, which are also drawn at the end; 0 draws none."""
    num_samples: int = setting(16, at_least=1, at_most=2**16, may_change=True)
    """How many are drawn each time."""
    sample_steps: int | None = setting(None, at_least=1, may_change=True)
    """Network calls per sample. Default: the timesteps."""
