"""The one training loop. A script subclasses `TrainSettings` and `Recipe`, then calls `train`."""

from .engines import Engine
from .launch import train
from .recipe import Batch, Loss, Recipe
from .settings import TrainSettings

__all__ = ["Batch", "Engine", "Loss", "Recipe", "TrainSettings", "train"]
