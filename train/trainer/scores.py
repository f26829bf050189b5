"""How a run tells its user of its held-out scores."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...utils.metrics import each_line, last_line

# A token's loss varies by about two nats, so a mean over fewer tokens than this is uncertain by more than a tenth.
FEWEST_TOKENS = 256


def is_meaningful(metrics: Mapping[str, Any]) -> bool:
    return bool(metrics.get("eval_tokens", FEWEST_TOKENS) >= FEWEST_TOKENS)


def describe_validation(metrics: Mapping[str, Any]) -> str:
    if not is_meaningful(metrics):
        return f"only {metrics['eval_tokens']} held-out tokens were scored, which is too few to mean anything"
    shown = {key: f"{value:.4f}" if isinstance(value, float) else value for key, value in metrics.items()}
    return ", ".join(f"{key} {value}" for key, value in shown.items() if not key.endswith("_error"))


def describe_result(folder: Path, is_bound: bool, is_branch: bool) -> str | None:
    """The closing score of a finished run, beside its score before the first update if it has one."""
    first, last = next(each_line(folder), {}), last_line(folder)[0]
    if not is_meaningful(last):
        return (
            f"There is no held-out score: {last['eval_tokens']} tokens are too few, and it takes {FEWEST_TOKENS}. "
            "Give --valid-data, or raise --holdout or --eval-tokens"
        )
    if (bits := last.get("eval_bits_per_byte")) is None:
        return None
    result = (
        f"Held-out bits per byte: at most {bits:.3f} (an upper bound)"
        if is_bound
        else f"Held-out bits per byte: {bits:.3f}"
    )
    # A branch's first line is its trunk's, whose held-out data may have been other.
    is_comparable = first.get("step") == 0 and not is_branch and first.get("eval_tokens") == last.get("eval_tokens")
    if not is_comparable or (before := first.get("eval_bits_per_byte")) is None:
        return result
    advice = ". The model has become worse; try a lower --learning-rate or fewer steps" if bits > before else ""
    return f"{result}, and {before:.3f} before training{advice}"
