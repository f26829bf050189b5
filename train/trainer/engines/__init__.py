"""The ways of sharing a model among ranks, behind one interface."""

from .base import Engine

__all__ = ["Engine", "engine_class"]


def engine_class(strategy: str) -> type[Engine]:
    if strategy == "fsdp":
        from .fsdp import FsdpEngine

        return FsdpEngine
    if strategy == "deepspeed":
        from .zero import ZeroEngine

        return ZeroEngine
    return Engine
