"""These tests need a GPU, real or simulated. tests/test_rehearsal.py runs them on the second."""

import contextlib
import warnings

import pytest
import torch
from triton_checks import INTERPRETED, watch  # noqa: F401

from longzoo.kernels.runtime import FallbackWarning, backend


@pytest.fixture(autouse=True)
def _on_our_kernels(monkeypatch):
    if INTERPRETED:  # where tests/kernels/gpu has run the self-checks
        monkeypatch.setattr(backend, "_self_check", lambda op, device: None)
    warnings.simplefilter("error", FallbackWarning)


@pytest.fixture
def waits():
    """`with waits() as seen` lists where the host waited for the GPU."""

    @contextlib.contextmanager
    def watching():
        seen = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", ".*synchronizing")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield seen
            finally:
                torch.cuda.set_sync_debug_mode("default")
        seen += [f"{note.filename}:{note.lineno}" for note in caught if "called a synchronizing" in str(note.message)]

    return watching
