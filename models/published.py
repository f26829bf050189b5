"""Hybrids that others have published. Each is a `Hybrid` with its own config's keys and weights' names."""

from .formats.bamba import Bamba
from .formats.falcon_h1 import FalconH1
from .formats.granite import Granite
from .formats.lfm2 import Lfm2
from .formats.nemotron_h import NemotronH
from .formats.olmo_hybrid import OlmoHybrid
from .formats.qwen3 import Qwen3
from .formats.qwen3_5 import Qwen35
from .formats.qwen3_next import Qwen3Next, Qwen35Moe

__all__ = [
    "Bamba", "FalconH1", "Granite", "Lfm2", "NemotronH", "OlmoHybrid", "Qwen3", "Qwen3Next", "Qwen35", "Qwen35Moe",
]  # fmt: skip
