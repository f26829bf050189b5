"""The settings that shape the loss of one row."""

from typing import NamedTuple


class Options(NamedTuple):
    ignore_index: int
    smoothing: float
    z_loss: float
    scale: float
    cap: float  # 0 for none


SCHEMA = "int ignore_index, float smoothing, float z_loss, float scale, float cap"
