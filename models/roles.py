"""What each parameter is for, which decides its optimiser and its weight decay."""

from typing import Literal, get_args

from torch import nn

from .errors import ModelError

Role = Literal["matrix", "embedding", "head", "recurrence", "vector"]
DECAYING: tuple[Role, ...] = ("matrix", "embedding", "head")

_RECURRENCE = (".A_log", ".D", ".dt_bias", ".dt_proj.bias")


def role_of(model: nn.Module, name: str, head: nn.Module | None) -> Role:
    """A module may name the roles of its own parameters, as in `roles = {"decay": "recurrence"}`."""
    path, _, own = name.rpartition(".")
    module, shape = model.get_submodule(path), model.get_parameter(name).shape
    if (role := getattr(module, "roles", {}).get(own)) is not None:
        if role not in get_args(Role) or (role == "matrix" and len(shape) not in (2, 3)):
            raise ModelError(
                f"{name} cannot have the role {role!r}: the roles are {', '.join(get_args(Role))}, "
                "and a matrix has two axes, or three if it is one for each expert"
            )
        return role  # type: ignore[no-any-return]
    if name.endswith(_RECURRENCE):
        return "recurrence"
    if len(shape) == 3 and min(shape[1:]) > 1 and ".mlp." in name:
        return "matrix"  # one for each expert
    if len(shape) != 2 or (min(shape) == 1 and not isinstance(module, nn.Linear)):
        return "vector"  # gains, biases, and the taps of a depthwise convolution
    return "embedding" if isinstance(module, nn.Embedding) else "head" if module is head else "matrix"
