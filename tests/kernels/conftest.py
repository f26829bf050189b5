import importlib.util
import sys
import types

import pytest


@pytest.fixture
def mamba_ssm(monkeypatch):
    """Imports a module of mamba-ssm without its CUDA extension, which its reference functions do not need."""
    spec = importlib.util.find_spec("mamba_ssm")
    if spec is None:
        pytest.skip("mamba-ssm is not installed")
    if "mamba_ssm" not in sys.modules:
        package = types.ModuleType("mamba_ssm")
        package.__path__ = spec.submodule_search_locations
        monkeypatch.setitem(sys.modules, "mamba_ssm", package)
        monkeypatch.setitem(sys.modules, "selective_scan_cuda", types.ModuleType("selective_scan_cuda"))
    before = set(sys.modules)
    yield lambda name: importlib.import_module(f"mamba_ssm.{name}")
    for name in set(sys.modules) - before:
        if name.startswith("mamba_ssm"):
            del sys.modules[name]
