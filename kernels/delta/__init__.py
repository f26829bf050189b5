"""The gated delta rule: a decaying memory that replaces what it holds for a key."""

from .op import gated_delta_rule

__all__ = ["gated_delta_rule"]
