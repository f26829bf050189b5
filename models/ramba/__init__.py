"""RAMba (Hu et al. 2025): Mamba-2 that looks up chunks of its past, and the paper's baseline with NSA layers."""

from .config import MambaNSAConfig, RambaConfig
from .hybrid import HybridModel, HybridState, PieceState
from .model import Ramba
from .nsa import MambaNSA

__all__ = ["HybridModel", "HybridState", "MambaNSA", "MambaNSAConfig", "PieceState", "Ramba", "RambaConfig"]
