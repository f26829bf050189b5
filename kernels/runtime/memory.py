"""Allocation of the native kernels' results. Touching a fresh page costs more than most kernels spend on it."""

import ctypes
import functools
import mmap
import platform
from collections.abc import Sequence

import torch
from torch import Tensor

_CPU = torch.device("cpu")
_MAPPED = 32 << 20  # glibc maps a block of this size afresh each time, whatever it is told


def empty(shape: Sequence[int], dtype: torch.dtype = torch.float32, device: torch.device = _CPU) -> Tensor:
    """A contiguous tensor, whatever torch's default type and device are. A large one asks for huge pages."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if type(tensor) is Tensor and tensor.nbytes >= _MAPPED and tensor.is_cpu and (libc := _glibc()):
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), getattr(mmap, "MADV_HUGEPAGE", 0))
    return tensor


def empty_like(tensor: Tensor | None, dtype: torch.dtype | None = None) -> Tensor | None:
    return None if tensor is None else empty(tensor.shape, dtype or tensor.dtype)


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
