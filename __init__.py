"""Train and study language models on very long sequences."""

import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .eval.perplexity import perplexity
    from .eval.scoring.tracing import trace
    from .kernels.compat.patch import patch_transformers
    from .models.loading import load_model
    from .train.trainer.fit import fit
    from .utils.generation import generate

if sys.platform == "win32":
    _ADVICE = "longzoo does not run on Windows itself; install it in WSL (`wsl --install`)"
    # A command of ours ends with that line alone. Any other program gets an error that it can catch.
    _PROGRAM = Path(sys.argv[0])
    if _PROGRAM.stem in ("longzoo", "-m") or Path(__file__).parent.resolve() in _PROGRAM.resolve().parents[:2]:
        sys.stderr.write(f"error: {_ADVICE}\n")
        raise SystemExit(2)
    raise ImportError(_ADVICE)

__version__ = "0.1.0"
__all__ = ["fit", "generate", "load_model", "patch_transformers", "perplexity", "trace"]

# Loaded on use, so that `longzoo --help` does not wait for torch.
_HOMES = {
    "fit": ".train.trainer.fit",
    "generate": ".utils.generation",
    "load_model": ".models.loading",
    "patch_transformers": ".kernels.compat.patch",
    "perplexity": ".eval.perplexity",
    "trace": ".eval.scoring.tracing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
