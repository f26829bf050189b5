"""transformers' own Mamba and Mamba-2 on our kernels.

Its mixers look up their convolution and scan by name at each call. Only those functions and the norms are replaced, so
the code for masks, caches and projections stays transformers' own, and models that are already built follow.
"""

from typing import Any, Self

import torch
from torch import Tensor

from ..norm import rms_norm
from .conv import causal_conv1d_fn
from .scan import selective_scan_fn
from .ssd import mamba_chunk_scan_combined

_replaced: dict[tuple[Any, str], Any] = {}  # (module or class, attribute) -> transformers' own


class Patch:
    """`undo()` gives transformers its own code back. A `with` block ends by restoring what it found."""

    def __init__(self, was_patched: bool) -> None:
        self._was_patched = was_patched

    def undo(self) -> None:
        while _replaced:
            (owner, name), own = _replaced.popitem()
            setattr(owner, name, own)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if not self._was_patched:
            self.undo()


def patch_transformers() -> Patch:
    """Run transformers' Mamba and Mamba-2 on our kernels, in this process. A second call changes nothing."""
    patch = Patch(was_patched=bool(_replaced))
    if not _replaced:
        replacements = _replacements()
        if missing := [name for owner, name in replacements if not hasattr(owner, name)]:
            raise ImportError(
                f"this release of transformers has no {missing[0]} to replace; pip install 'transformers>=5.17'"
            )
        for (owner, name), ours in replacements.items():
            _replaced[owner, name] = getattr(owner, name)
            setattr(owner, name, ours)
    return patch


def _replacements() -> dict[tuple[Any, str], Any]:
    from transformers.models.mamba import modeling_mamba as one
    from transformers.models.mamba2 import modeling_mamba2 as two

    return {
        (one, "causal_conv1d_fn"): _conv,
        (one, "mamba_selective_scan"): _scan,
        (one, "mamba_inner_fn"): _decline,
        (one.MambaRMSNorm, "forward"): _norm,
        (two, "causal_conv1d_fn"): _conv,
        (two, "mamba2_chunk_scan"): _ssd,
        (two, "mamba2_split_conv1d_scan_combined"): _decline,
        (two.Mamba2RMSNorm, "forward"): _norm,
        (two.MambaRMSNormGated if hasattr(two, "MambaRMSNormGated") else two.Mamba2RMSNormGated, "forward"): _norm,
    }


def _conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, seq_idx: Tensor | None = None, **unused: Any
) -> Any:
    if activation in ("silu", "swish"):
        return causal_conv1d_fn(x, weight, bias, seq_idx, activation=activation)
    from transformers.activations import ACT2FN

    return ACT2FN[activation](causal_conv1d_fn(x, weight, bias, seq_idx))


def _scan(*tensors: Any, **options: Any) -> Any:
    return selective_scan_fn(*tensors, **_only(options, "D", "z", "delta_bias", "delta_softplus", "return_last_state"))


def _ssd(*tensors: Any, **options: Any) -> Any:
    names = ("chunk_size", "D", "z", "dt_bias", "dt_softplus", "dt_limit", "seq_idx", "return_final_states")
    if options.get("initial_states") is not None:  # the cache overwrites it before backward
        options["initial_states"] = options["initial_states"].clone()
    return mamba_chunk_scan_combined(*tensors, **_only(options, "initial_states", *names))


def _only(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """transformers hands a model's every keyword argument down to its kernels."""
    return {name: options[name] for name in names if name in options}


def _decline(*args: Any, **options: Any) -> None:
    """In place of mamba-ssm's fused mixers, which would pass over masks and adapters."""


def _norm(module: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
    x, weight = hidden_states, module.weight
    groups = len(weight) // getattr(module, "group_size", len(weight))
    y = rms_norm(x, weight, eps=module.variance_epsilon, gate=gate, groups=groups)
    return y.to(torch.promote_types(x.dtype, weight.dtype))
