"""The Mamba or Mamba-2 that a run with carried state starts from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ...models.config import build_config
from ...models.loading import ModelPlan, families, plan_model
from ..errors import UserError
from ..tokenizer import load_tokenizer
from ..training import TrainSettings

_NEOX_VOCABULARY = 50277


@dataclass(kw_only=True)
class ModelSettings(TrainSettings):
    model: str | None = None
    """A folder, a hub id, a preset such as mamba-130m, or a config.json. Default: a new model of the sizes below."""
    from_scratch: bool = False
    """Take only the config and tokenizer of --model."""
    model_type: Literal["mamba", "mamba2"] = "mamba"
    """The kind of a new model."""
    d_model: int = 128
    """Its width."""
    n_layer: int = 4
    """Its depth."""
    d_state: int = 16
    """Its state size."""
    delta_ratio: float | None = None
    """Multiplies every step size, and is saved in the model's config."""

    free = TrainSettings.free | {"model"}  # compared by its config, so that the folder may move

    def check(self) -> None:
        super().check()
        self.require_positive("d_model", "n_layer", "d_state", "delta_ratio")


def plan_starting_model(s: ModelSettings) -> ModelPlan:
    """Also settles `s.tokenizer` for a model that comes without one."""
    overrides = {} if s.delta_ratio is None else {"delta_ratio": s.delta_ratio}
    if s.model is None:
        s.tokenizer = s.tokenizer or "bytes"
        tokenizer = load_tokenizer(s.tokenizer)
        shared = {"vocab_size": tokenizer.vocab_size, "eos_token_id": tokenizer.eos_id, **overrides}
        shared |= {"bos_token_id": tokenizer.bos_id, "pad_token_id": tokenizer.pad_id}
        sizes = {"d_model": s.d_model, "n_layer": s.n_layer, "d_state": s.d_state}
        if s.model_type == "mamba2":
            head = next(size for size in (32, 16, 8, 4, 2) if 2 * s.d_model % size == 0)
            sizes = {"hidden_size": s.d_model, "num_hidden_layers": s.n_layer, "state_size": s.d_state, "n_groups": 1}
            sizes |= {"head_dim": head, "num_heads": 2 * s.d_model // head, "tie_word_embeddings": True}
        family = families()[s.model_type]
        return ModelPlan(family, build_config(family.config_class, sizes | shared))

    source = s.model
    published = source.removeprefix("state-spaces/").removesuffix("-slimpj")
    if s.dry_run and not Path(source).exists() and any(published in family.presets for family in families().values()):
        source = published  # the same shapes, without the network
    config_only = s.from_scratch or source.lower().endswith(".json")
    plan = plan_model(source, weights=not (config_only or s.dry_run))
    if plan.model.family not in ("mamba", "mamba2"):
        raise UserError(f"--model {s.model} is a {plan.model.family} model; this script trains mamba and mamba2")
    if s.tokenizer is None and not plan.model.tokenizer_files and plan.model.config.vocab_size == _NEOX_VOCABULARY:
        s.tokenizer = "EleutherAI/gpt-neox-20b"  # state-spaces' checkpoints use it but do not include it
    return plan_model(source, weights=plan.pretrained, **overrides) if overrides else plan
