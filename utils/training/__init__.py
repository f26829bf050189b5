"""The trainer at its released import path. This is the one import that points down the layout."""

from ...train.trainer import Batch, Engine, Loss, Recipe, TrainSettings, train

__all__ = ["Batch", "Engine", "Loss", "Recipe", "TrainSettings", "train"]
