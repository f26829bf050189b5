"""RAMba (Hu et al. 2025): Mamba-2 that looks up chunks of its past, and the paper's baseline with NSA layers."""

from .base import PieceState
from .config import MambaNSAConfig, RambaConfig, SwaHsaConfig
from .model import Ramba
from .nsa import MambaNSA
from .swa import SwaHsa

__all__ = ["MambaNSA", "MambaNSAConfig", "PieceState", "Ramba", "RambaConfig", "SwaHsa", "SwaHsaConfig"]
