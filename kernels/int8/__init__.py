"""Linear layers and embeddings whose weights have 8 bits, for inference on a CPU."""

from .op import int8_embedding, int8_expert_linear, int8_linear
from .packing import pack, packed_shape, unpack

__all__ = ["int8_embedding", "int8_expert_linear", "int8_linear", "pack", "packed_shape", "unpack"]
