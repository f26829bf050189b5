"""The one trainer. A script subclasses the settings and `Recipe`, chooses the recipe's parts, and calls `train`."""

from .engines import Engine
from .launch import train
from .parts import Batch, Carry, Loss, NextToken, Objective, Part, Parts, Rows, Validation
from .recipe import Recipe
from .settings import ModelSettings, TrainSettings

__all__ = [
    "Batch", "Carry", "Engine", "Loss", "ModelSettings", "NextToken", "Objective", "Part", "Parts", "Recipe", "Rows",
    "TrainSettings", "Validation", "train",
]  # fmt: skip
