"""The one trainer. A script subclasses `Recipe`, overrides a hook or chooses other parts, and calls `train`."""

from ..config.settings import ModelSettings, TrainSettings
from .engines import Engine
from .launch import train
from .next_token import NextToken
from .parts import Batch, Carry, Loss, Objective, Part, Parts, Rows, Validation
from .recipe import Recipe

__all__ = [
    "Batch", "Carry", "Engine", "Loss", "ModelSettings", "NextToken", "Objective", "Part", "Parts", "Recipe", "Rows",
    "TrainSettings", "Validation", "train",
]  # fmt: skip
