"""Importing a package that an extra installs."""

import importlib
from typing import Any

from .errors import UserError

_EXTRAS = {"deepspeed": "deepspeed", "wandb": "wandb", "tensorboard": "tensorboard", "lm_eval": "eval"}
_EXTRAS |= dict.fromkeys(("mamba_ssm", "causal_conv1d", "flash_attn", "liger_kernel"), "peers")


def require(module: str) -> Any:
    """Import `module`, or say how to install it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        if package not in _EXTRAS:
            raise UserError(f"this needs {package}, which is not installed: pip install {package}") from error
        extra = _EXTRAS[package]
        raise UserError(
            f"this needs {package}, from longzoo's '{extra}' extra: run pip install '.[{extra}]' in the checkout"
        ) from error
