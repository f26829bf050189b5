"""What the trainer, generation and evaluation rely on in every model, as checks that anyone can run on a mixer."""

import copy
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .base import LanguageModel
from .generation import generate
from .loading import ModelPlan, load_model
from .state import map_tensors, select, tensors

__all__ = ["CHECKS", "check_mixer", "check_model"]

ROWS, LENGTH, CUTS = 3, 45, (0, 1, 2, 9, 10, 31, 45)
CHECKS: dict[str, Callable[[Any, Tensor], None]] = {}


def check_mixer(name: str, d_model: int = 32, **options: Any) -> None:
    """`check_model` on two layers of the registered mixer `name`, built with `options`."""
    check_model(mixer_model(name, d_model, **options))


def mixer_model(name: str, d_model: int = 32, **options: Any) -> LanguageModel:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return load_model("hybrid-tiny", layers=[name], n_layer=2, d_model=d_model, mlp_width=0, mixers={name: options})


def check_model(model: LanguageModel, *names: str) -> None:
    """Run the `CHECKS` of these names, by default all, on copies of a small model. A failure is an AssertionError."""
    for name in names or CHECKS:
        with torch.random.fork_rng([]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            subject = copy.deepcopy(model).cpu().eval()
            for weight in subject.parameters():  # a weight that starts at zero would hide what lies behind it
                weight.add_(torch.randn_like(weight), alpha=0.1)
            try:
                CHECKS[name](subject, torch.randint(min(256, model.vocab_size), (ROWS, LENGTH)))
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from None


def _check(function: Callable[[Any, Tensor], None]) -> None:
    CHECKS[function.__name__] = function


def _causal_check(function: Callable[[Any, Tensor], None]) -> None:
    CHECKS[function.__name__] = lambda model, ids: function(model, ids) if model.causal else None


def _call(model: Any, ids: Tensor, **options: Any) -> Any:
    return model(ids, **options) if model.causal else model(ids, t=1, **options)


def _in_pieces(model: Any, ids: Tensor, **flags: Tensor) -> tuple[Tensor, Any]:
    logits, state = [], model.zero_state(len(ids))
    for start, stop in itertools.pairwise(CUTS):
        output = model(ids[:, start:stop], state, **{name: x[:, start:stop] for name, x in flags.items()})
        logits.append(output.logits)
        state = output.state
    return torch.cat(logits, 1), state


def _expect(actual: Any, expected: Any, complaint: str, tolerance: float = 1e-4) -> None:
    for x, y in zip(tensors(actual), tensors(expected), strict=True):
        if x.shape != y.shape or not torch.allclose(x, y, rtol=tolerance, atol=tolerance):
            gap = f"by {(x * 1 - y * 1).abs().max().item():.2g}" if x.shape == y.shape else "in shape"
            raise AssertionError(f"{complaint} (they differ {gap})")


@_causal_check
def pieces(model: Any, ids: Tensor) -> None:
    """Any split gives the logits and gradients of one pass."""
    with torch.enable_grad():
        split, whole = _in_pieces(model, ids)[0], model(ids).logits
        _expect(split, whole, "a row read in pieces does not give the logits of one pass")
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        found, wanted = (
            torch.autograd.grad(x[:, -14:].square().mean(), weights, materialize_grads=True) for x in (split, whole)
        )
    floor = 1e-3 * max(y.abs().max() for y in wanted)  # a gradient that is zero in theory is rounding error alone
    for x, y in zip(found, wanted, strict=True):
        _expect(x / (scale := y.abs().max() + floor), y / scale, "the gradient does not pass through the state", 1e-3)


@_causal_check
def state_is_a_value(model: Any, ids: Tensor) -> None:
    """A call leaves its state as it was, rows come first, and a state of fixed size keeps it."""
    state = _in_pieces(model, ids, mask=torch.rand(ids.shape) < 0.7)[1]
    before, logits = map_tensors(torch.clone, state), model(ids, state).logits
    model(ids[:, :1], state)
    _expect(state, before, "a call changed the state that it was given", 0)
    rows = [2, 0, 0]
    _expect(model(ids[rows], select(state, rows)).logits, logits[rows], "the state's tensors do not have rows first")


@_causal_check
def resets(model: Any, ids: Tensor) -> None:
    """Packed documents get the logits that they get alone."""
    starts, reset = [[0, 9, 10, 25], [1, 30], [44]], torch.zeros_like(ids, dtype=torch.bool)
    for row, own in enumerate(starts):
        reset[row, own] = True
    alone = [
        [model(part[None]).logits[0] for part in row.tensor_split(own) if len(part)]
        for row, own in zip(ids, starts, strict=True)
    ]
    for logits in (model(ids, reset=reset).logits, _in_pieces(model, ids, reset=reset)[0]):
        _expect(logits, torch.stack([torch.cat(row) for row in alone]), "a document sees past context.reset")


@_check
def padding(model: Any, ids: Tensor) -> None:
    """Padding on the left, on the right or in between changes nothing."""
    mask = torch.stack([torch.arange(LENGTH) >= 11, torch.arange(LENGTH) < 20, torch.rand(LENGTH) < 0.7])
    alone = torch.cat([_call(model, row[real][None]).logits[0] for row, real in zip(ids, mask, strict=True)])
    for logits in (
        _call(model, ids, mask=mask).logits,
        *(_in_pieces(model, ids, mask=mask)[:1] if model.causal else ()),
    ):
        _expect(logits[mask], alone, "tokens where context.mask is false change the result")


@_causal_check
def generation(model: Any, ids: Tensor) -> None:
    """`generate` equals repeated `forward`: in either mode, in a batch, and from a state."""
    prompts, expected = [ids[0, :30], ids[1, :12]], []
    for row in prompts:
        for _ in range(6):
            logits = model(row[None]).logits[0, -1].index_fill(0, torch.tensor(model.reserved_ids).long(), -torch.inf)
            row = torch.cat((row, logits.argmax()[None]))
        expected.append(row[-6:])
    state, wanted = model(ids[:2, :5]).state, torch.stack(expected)
    for training in (False, True):
        _expect(
            torch.tensor(generate(model.train(training), prompts, 6, temperature=0)),
            wanted,
            "generate differs from forward",
            0,
        )
        continued = generate(model, [row[5:] for row in prompts], 6, temperature=0, state=state)
        _expect(torch.tensor(continued), wanted, "generate from a state differs from forward", 0)


@_check
def saving(model: Any, ids: Tensor) -> None:
    """The model and its state come back from their files."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        loaded, file = load_model(folder), Path(folder, "state.safetensors")
        _expect(_call(loaded, ids).logits, _call(model, ids).logits, "the saved model computes something else")
        if model.causal:
            model.save_state(state := model(ids).state, file)
            _expect(loaded(ids, loaded.load_state(file)).logits, model(ids, state).logits, "the saved state differs")


@_check
def meta_build(model: Any, ids: Tensor) -> None:
    """The model can be planned without memory and filled one weight at a time, as sharded training does."""
    plan = ModelPlan(type(model), model.config)
    if model.causal and any(x.is_meta for x in tensors(plan.model.zero_state(1, "cpu"))):
        raise AssertionError("zero_state must make its tensors on `device`, and not from weights")
    if not all(x.is_meta for x in plan.model.parameters()) or not _call(plan.build(), ids).logits.isfinite().all():
        raise AssertionError("the constructor must leave the device to torch, and give every weight a finite value")


@_check
def gradients(model: Any, ids: Tensor) -> None:
    """The loss is that of the logits, and reaches every parameter."""
    targets = ids.roll(1, 0)
    with torch.enable_grad():
        loss = _call(model, ids, targets=targets).loss_sum
        loss.backward()
    expected = torch.nn.functional.cross_entropy(_call(model, ids).logits.mT, targets, reduction="sum")
    _expect(loss, expected, "the fused loss is not that of the logits")
    for name, weight in model.named_parameters():
        if weight.requires_grad and (weight.grad is None or not weight.grad.any() or not weight.grad.isfinite().all()):
            raise AssertionError(f"{name} gets no gradient, or one that is not finite")
