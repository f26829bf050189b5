"""A state as safetensors, with enough of its model to tell that model from another."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ...files import write_file
from ..errors import ModelError, require_known_format
from ..state import from_named, named_tensors

FORMAT_VERSION = 2  # written only with a conversation


def write_state(file: Path, state: Any, model: Any, conversation: bytes | None = None) -> None:
    """A conversation is stored as a tensor, since it may be longer than safetensors allows its metadata to be."""
    if file.exists() and file.stat().st_size and not _read_stamp(file):
        raise ModelError(f"{file} exists and is not a saved state; choose another name")
    named = {name: x.detach().to("cpu", copy=True).contiguous() for name, x in named_tensors(state)}
    if conversation:
        named["conversation"] = torch.frombuffer(bytearray(conversation), dtype=torch.uint8)
    stamp = json.dumps({"format": FORMAT_VERSION if conversation else 1, "model": _describe(model)})
    write_file(file, save({**named, "weights": _sample(model)}, metadata={"longzoo_state": stamp}))


def read_state(file: Path, model: Any, device: torch.device) -> Any:
    """The state, on the model's device."""
    if not (stamp := _read_stamp(file)):
        raise ModelError(f"{file} is missing, damaged or not a state that `save_state` wrote")
    require_known_format(file, "state", stamp["format"], FORMAT_VERSION)
    for key, value in _describe(model).items():
        if (theirs := stamp["model"].get(key, value)) != value:
            raise ModelError(f"{file} is another model's state: its {key} is {theirs!r}, not {value!r}")
    with safe_open(file, "pt") as handle:
        named = {name: handle.get_tensor(name) for name in handle.keys()}  # noqa: SIM118 (not a dict)
    theirs, ours = named.pop("weights"), _sample(model)
    if theirs.shape != ours.shape or not torch.allclose(theirs, ours, rtol=2**-7, atol=1e-7):  # allows bfloat16
        raise ModelError(f"{file} is another model's state: the config is the same, but the weights differ")
    return from_named({name: tensor.to(device) for name, tensor in named.items()}, model.zero_state(1))


def read_conversation(file: Path) -> bytes | None:
    """What was saved with a state that `read_state` has accepted."""
    with safe_open(file, "pt") as handle:
        names = handle.keys()
        return handle.get_tensor("conversation").numpy().tobytes() if "conversation" in names else None


def _read_stamp(file: Path) -> Any:
    try:
        with safe_open(file, "pt") as handle:
            return json.loads((handle.metadata() or {})["longzoo_state"])
    except (OSError, SafetensorError, KeyError, ValueError, RecursionError):
        return None


def _describe(model: Any) -> dict[str, Any]:
    """A config marks with `compare=False` the fields that say how to run a model, not what it is."""
    skipped = {field.name for field in dataclasses.fields(model.config) if not field.compare}
    config = {key: value for key, value in model.export_config().items() if key not in skipped}
    return dict(json.loads(json.dumps({"family": model.family, **config})))


def _sample(model: Any) -> Tensor:
    """A model in 8 bits goes by the weights that it was made from, so that it can share states with that model."""
    return sample_weights(model.parameters()) if model.wide_sample is None else model.wide_sample


def sample_weights(weights: Iterable[Tensor]) -> Tensor:
    return torch.cat([x.detach().flatten()[:: max(1, x.numel() // 16)].float().cpu() for x in weights])
