"""How fast a mixer or an MLP trains and decodes beside a built-in one, and whether a Python loop is what slows it."""

import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...models.base import LanguageModel
from ...models.contract import mixer_model, mlp_model
from ...models.generation import generate
from ...models.layers.steps import Steps, has_steps
from ..benchmarks.meters import seconds_per_call

LENGTH, NEW_TOKENS = 1024, 256  # of the row that is trained on, and of the text that is decoded
TURNS, BUDGET = 7, 2.0  # each time is the best of this many turns, or of as many as fit in these seconds
SLOW = 1.5  # times the baseline, from which a loop over chunks is worth a remark
_KERNELS, _TORCH = Path(__file__).parents[2] / "kernels", Path(torch.__file__).parent
_LAYERS = _KERNELS.parent / "models" / "layers"


def describe_speed(model: LanguageModel, name: str, d_model: int, is_mlp: bool = False) -> str:
    """`model` is the `mixer_model` or the `mlp_model` of `name`."""
    rival = "swiglu" if is_mlp else "gated_delta"
    baseline = mlp_model(rival, d_model) if is_mlp else mixer_model(rival, d_model, key_dim=math.gcd(d_model, 32))
    training = _best_seconds([_training_step(model), _training_step(baseline)])
    decoding = _best_seconds([_decoding(model), _decoding(baseline)])
    rows = [
        (f"training step, 1 × {LENGTH:,} tokens", "ms", [1e3 * seconds for seconds in training]),
        ("decoding, a token", "µs", [1e6 * seconds / NEW_TOKENS for seconds in decoding]),
    ]
    lines = [f"Speed of two layers of width {d_model} on the CPU, beside {rival}:"]
    for what, unit, (own, other) in rows:
        lines.append(f"  {what:<32}{own:>9,.1f} {unit} against {other:>7,.1f} {unit}: {own / other:.1f}× the time")
    if cause := find_loop(model, is_slow=training[0] > SLOW * training[1]):
        lines.append(f"{name} {cause}")
    if reason := why_decoded_in_python(model):
        lines.append(f"{name} decodes in Python, outside the one-token program: {reason}")
    return "\n".join(lines)


def find_loop(model: LanguageModel, is_slow: bool = True) -> str | None:
    """What to say if longer rows make more calls to torch, as a Python loop does and a kernel does not."""
    short, long = (_calls_by_line(model, length) for length in (LENGTH // 2, LENGTH))
    growth = long - short
    per_token = growth.total() / (LENGTH // 2) / len(model.blocks())
    if not growth:
        return None
    if any(Path(file).is_relative_to(_KERNELS) for file, _ in growth):
        if per_token < 1:
            return None
        return (
            f"makes {per_token:.0f} calls to torch for each token, because an op runs its reference and not a kernel. "
            "See to any warning above, unset LONGZOO_BACKEND, or run `longzoo doctor`."
        )
    file, line = growth.most_common(1)[0][0]
    where, remedy = f"{Path(file).name}:{line}", "Write one token's step with @recurrence, and it becomes one kernel."
    if max(growth.values()) >= LENGTH // 2:
        return (
            f"has a Python loop over tokens at {where}, which makes {per_token:.0f} calls to torch for each. {remedy}"
        )
    return f"has a Python loop over chunks at {where}. {remedy}" if is_slow else None


@torch.no_grad()
def why_decoded_in_python(model: Any) -> str | None:
    """None if the layers' decoding was derived from their `forward`, or if no layer's can be on this backend."""
    if not has_steps(model.eval().backbone):
        return None
    steps = Steps(model.backbone, model(_ids(1)).state, length=1)
    steps.ids = _ids(1)
    steps(model.get_input_embeddings()(steps.ids)[:, 0])
    return next(iter(steps.in_python.values()), None)


def _training_step(model: LanguageModel) -> Callable[[], None]:
    ids = _ids(LENGTH)

    def step() -> None:
        model.train().zero_grad()
        model(ids, targets=ids).loss_sum.backward()

    return step


def _decoding(model: LanguageModel) -> Callable[[], object]:
    return lambda: generate(model.eval(), [[1]], NEW_TOKENS, temperature=0)


def _best_seconds(calls: Sequence[Callable[[], object]]) -> list[float]:
    """The calls take turns, so that a busy moment slows them alike. A first one, untimed, builds any kernel."""
    for call in calls:
        call()
    turns: list[list[float]] = []
    deadline = time.perf_counter() + BUDGET
    while not turns or (len(turns) < TURNS and time.perf_counter() < deadline):
        turns.append([seconds_per_call(call, torch.device("cpu")) for call in calls])
    return [min(times) for times in zip(*turns, strict=True)]


def _ids(length: int) -> torch.Tensor:
    return torch.randint(256, (1, length), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def _calls_by_line(model: LanguageModel, length: int) -> Counter[tuple[str, int]]:
    ids = _ids(length)
    model(ids)  # whatever is traced or built once is then out of the count
    with _CallCounter() as counter:
        model(ids)
    return counter.calls  # type: ignore[no-any-return]


class _CallCounter(TorchFunctionMode):
    """Counts the calls to torch by the nearest line that led to them, in a mixer or in an op's reference."""

    def __init__(self) -> None:
        super().__init__()
        self.calls, self._libraries = Counter[tuple[str, int]](), tuple(f"{x}/" for x in (_TORCH, _KERNELS, _LAYERS))

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        frame = sys._getframe(1)
        while frame.f_back and (file := frame.f_code.co_filename).startswith(self._libraries):
            if file.endswith("reference.py"):
                break
            frame = frame.f_back
        self.calls[frame.f_code.co_filename, frame.f_lineno] += 1
        return func(*args, **kwargs or {})
