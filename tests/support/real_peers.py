"""The peers' real packages on a machine without a GPU. `make test` installs their Python parts, from tests/peers.txt.

Their CUDA extensions are absent, so what can be called is their plain PyTorch references, and their Triton kernels in
the interpreter.
"""

import contextlib
import importlib
import importlib.machinery
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch

PACKAGES = ("mamba_ssm", "causal_conv1d", "flash_attn", "fla")
EXTENSIONS = ("selective_scan_cuda", "causal_conv1d_cuda", "flash_attn_2_cuda")
UNOPENED = ("mamba_ssm", "fla.ops")  # whose `__init__` would import every model or op
_CARD = types.SimpleNamespace(warp_size=32, multi_processor_count=2)


@contextlib.contextmanager
def importing_peers():
    """Gives a function that imports one of their modules. Afterwards none is left for transformers to find."""
    triton = pytest.importorskip("triton")
    search = [str(Path(sys.prefix, "peers")), *sys.path]

    def first_configuration(tuner, *arguments, **options):
        config = tuner.best_config = tuner.configs[0]
        if config.pre_hook:
            config.pre_hook(dict(zip(tuner.arg_names, arguments, strict=False)) | options | config.all_kwargs())
        return tuner.fn.run(*arguments, **options, **config.all_kwargs())

    def load(module):
        package = module.partition(".")[0]
        if (spec := importlib.machinery.PathFinder.find_spec(package, search)) is None:
            pytest.skip(f"{package} is not installed; `make test` installs it")
        for name in UNOPENED:
            if name.startswith(package) and name not in sys.modules:
                sys.modules[name] = types.ModuleType(name)
                sys.modules[name].__path__ = [str(Path(*spec.submodule_search_locations, *name.split(".")[1:]))]
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
            patch.setattr(sys, "path", search)
            importlib.import_module(package)
            return importlib.import_module(module)

    before = set(sys.modules)
    with pytest.MonkeyPatch.context() as patch:
        for name in EXTENSIONS:
            patch.setitem(sys.modules, name, types.ModuleType(name))
        patch.setattr(triton.runtime.Autotuner, "run", first_configuration)
        patch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
        patch.setattr(torch.cuda, "current_device", lambda: 0)
        patch.setattr(torch.cuda, "get_device_properties", lambda *_: _CARD)
        try:
            yield load
        finally:
            for name in set(sys.modules) - before:
                if name.partition(".")[0] in PACKAGES:
                    del sys.modules[name]
