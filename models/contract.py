"""What the trainer, generation and evaluation rely on in every model, as checks to run on a mixer or an MLP."""

import contextlib
import copy
import itertools
import math
import tempfile
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..kernels.runtime import FallbackWarning
from .base import LanguageModel
from .decoding import Decoder
from .errors import ModelError
from .generation import generate
from .layers import Block, Context, Mixer
from .layers.combined import SideBySide
from .layers.split import ContextGroup, Split
from .loading import load_model
from .near_ties import NearTies
from .plan import ModelPlan
from .simulated_ranks import on_ranks
from .state import detach, map_tensors, select, tensors

__all__ = ["CHECKS", "check_mixer", "check_mlp", "check_model"]

ROWS, LENGTH, CUTS = 3, 45, (1, 2, 9, 10, 31)
CHUNKS = (16, 32, 64, 128, 256)  # the sizes that kernels usually cut a row into
EDGES = tuple(size + offset for size in CHUNKS for offset in (-1, 0, 1))
LONG = 600  # two of the largest chunks, and a part of a third

# A check gets a model and (ROWS, LENGTH) ids. It raises AssertionError, or returns the reason why it does not apply.
Check = Callable[[Any, Tensor], str | None]
CHECKS: dict[str, Check] = {}


class NearMiss(AssertionError):
    """A failure by so little that it may be float32's rounding, which a norm of a small vector can magnify."""


def check_mixer(name: str, /, d_model: int = 32, **options: Any) -> None:
    """`check_model` on two layers of the registered mixer `name`, built with `options`."""
    check_model(mixer_model(name, d_model, **options))


def mixer_model(name: str, /, d_model: int = 32, **options: Any) -> LanguageModel:
    return _small_hybrid(d_model, layers=[name], mlp_width=0, mixers={name: options})


def check_mlp(name: str, /, d_model: int = 32, **options: Any) -> None:
    """`check_model` on two layers with the registered MLP `name`, built with `options`, each behind a mixer of ours."""
    check_model(mlp_model(name, d_model, **options))


def mlp_model(name: str, /, d_model: int = 32, **options: Any) -> LanguageModel:
    delta = {"gated_delta": {"key_dim": math.gcd(d_model, 32)}}
    return _small_hybrid(
        d_model, layers=["gated_delta"], mixers=delta, mlp=[name], mlp_width=2 * d_model, mlp_options=options
    )


def _small_hybrid(d_model: int, **keys: Any) -> LanguageModel:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return load_model("hybrid-tiny", n_layer=2, d_model=d_model, **keys)


def check_model(model: LanguageModel, *names: str) -> dict[str, str]:
    """Run the `CHECKS` of these names, by default all, on copies of a small model. A failure is an AssertionError.

    The result has the checks that do not apply to this model, each with the reason.
    """
    if unknown := [name for name in names if name not in CHECKS]:
        raise ModelError(f"there is no check {unknown[0]!r}; the checks are {', '.join(CHECKS)}")
    reasons = {name: _run_telling_ties(model, name) for name in names or CHECKS}
    return {name: reason for name, reason in reasons.items() if reason}


def _run_telling_ties(model: LanguageModel, name: str) -> str | None:
    """A router's near tie can fall either way by rounding, and then changes a token's logits by far more than rounding
    does. So a check that fails where there was such a tie is decided in float64.
    """
    try:
        return _run(model, name)
    except AssertionError:
        with contextlib.suppress(AssertionError):
            with NearTies() as ties, contextlib.suppress(AssertionError):
                _run(model, name)
            if ties.found and name != "bfloat16":
                return in_float64(model, name)
        raise


def in_float64(model: LanguageModel, name: str) -> str | None:
    """The check `name` with the same inputs and the same weights, where rounding errors shrink and mistakes stay."""
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):  # float64 has no kernels
        return _run(copy.deepcopy(model).double(), name)


def _run(model: LanguageModel, name: str) -> str | None:
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        subject = copy.deepcopy(model).cpu().eval()
        _add_noise(subject)
        try:
            return CHECKS[name](subject, _random_ids(model, ROWS, LENGTH))
        except AssertionError as error:
            kind = NearMiss if isinstance(error, NearMiss) else AssertionError
            raise kind(f"{name}: {error}") from None
        except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise AssertionError(f"{name}: {_describe(error, subject)}") from error


def _add_noise(model: LanguageModel) -> None:
    """A weight that starts at zero would hide what lies behind it.

    Matrices with more than 32 inputs get less, so that activations and their rounding errors don't grow with the width.
    """
    for weight in model.parameters():
        inputs = weight.shape[-1] if weight.dim() > 1 else 1
        weight.add_(torch.randn_like(weight, dtype=torch.float32), alpha=0.1 * math.sqrt(32 / max(32, inputs)))


def _describe(error: Exception, model: LanguageModel) -> str:
    """The error's first line, and the line of a mixer's or an MLP's own file that led to it, if one did."""
    mlps = [block.mlp for block in model.modules() if isinstance(block, Block)]
    modules = {type(module).__module__ for module in model.modules() if isinstance(module, Mixer) or module in mlps}
    modules.discard(SideBySide.__module__)
    places = [
        f" at {Path(frame.f_code.co_filename).name}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") in modules
    ]
    return f"{type(error).__name__}{''.join(places[-1:])}: " + str(error).partition("\n")[0]


def _check(function: Check) -> None:
    CHECKS[function.__name__] = function


def _causal_check(function: Check) -> None:
    CHECKS[function.__name__] = lambda model, ids: function(model, ids) if model.causal else "the model is not causal"


def _random_ids(model: LanguageModel, rows: int, length: int) -> Tensor:
    """Shorter than `length` if the model has no room for that."""
    return torch.randint(min(256, model.vocab_size), (rows, min(length, model.max_length or length)))


def _call(model: Any, ids: Tensor, **options: Any) -> Any:
    return model(ids, **options) if model.causal else model(ids, t=1, **options)


def _in_pieces(model: Any, ids: Tensor, cuts: Sequence[int] = CUTS, **flags: Tensor) -> tuple[Tensor, Any]:
    logits, state, length = [], model.zero_state(len(ids)), ids.shape[1]
    for start, stop in itertools.pairwise([0, *(cut for cut in cuts if 0 < cut < length), length]):
        output = model(ids[:, start:stop], state, **{name: x[:, start:stop] for name, x in flags.items()})
        logits.append(output.logits)
        state = output.state
    return torch.cat(logits, 1), state


def _expect(actual: Any, expected: Any, complaint: str, tolerance: float = 1e-4) -> None:
    for x, y in zip(tensors(actual), tensors(expected), strict=True):
        if x.shape != y.shape or not torch.allclose(x, y, rtol=tolerance, atol=tolerance):
            if x.shape != y.shape:
                raise AssertionError(f"{complaint} (they differ in shape)")
            gap = (x * 1 - y * 1).abs().max().item()
            detail = "a value is NaN" if math.isnan(gap) else f"they differ by {gap:.2g}"
            raise (NearMiss if gap < 10 * tolerance else AssertionError)(f"{complaint} ({detail})")


def _gradients(model: Any, loss: Tensor) -> Sequence[Tensor]:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.autograd.grad(loss, weights, materialize_grads=True)


def _expect_gradients(found: Sequence[Tensor], wanted: Sequence[Tensor], complaint: str) -> None:
    floor = 1e-3 * max(y.abs().max() for y in wanted)  # a gradient that is zero in theory is rounding error alone
    for x, y in zip(found, wanted, strict=True):
        _expect(x / (scale := y.abs().max() + floor), y / scale, complaint, 1e-3)


def _expect_documents(model: Any, ids: Tensor, starts: Sequence[Sequence[int]], cuts: Sequence[int]) -> None:
    """`starts` has, for each row, the places where its documents begin."""
    reset = torch.zeros_like(ids, dtype=torch.bool)
    for row, own in enumerate(starts):
        reset[row, list(own)] = True
    alone = [
        [model(part[None]).logits[0] for part in row.tensor_split(list(own)) if len(part)]
        for row, own in zip(ids, starts, strict=True)
    ]
    for logits in (model(ids, reset=reset).logits, _in_pieces(model, ids, cuts, reset=reset)[0]):
        _expect(logits, torch.stack([torch.cat(row) for row in alone]), "a document sees past context.reset")


def _expect_unpadded(model: Any, ids: Tensor, mask: Tensor, cuts: Sequence[int]) -> None:
    alone = torch.cat([_call(model, row[real][None]).logits[0] for row, real in zip(ids, mask, strict=True)])
    complaint = "tokens where context.mask is false change the result"
    _expect(_call(model, ids, mask=mask).logits[mask], alone, complaint)
    if model.causal:
        _expect(_in_pieces(model, ids, cuts, mask=mask)[0][mask], alone, complaint)


def _short_mask() -> Tensor:
    """(ROWS, LENGTH): padding on the left, on the right and in between."""
    return torch.stack([torch.arange(LENGTH) >= 11, torch.arange(LENGTH) < 20, torch.rand(LENGTH) < 0.7])


@_causal_check
def pieces(model: Any, ids: Tensor) -> None:
    """Any split gives the logits and gradients of one pass."""
    with torch.enable_grad():
        split, whole = _in_pieces(model, ids)[0], model(ids).logits
        _expect(split, whole, "a row read in pieces does not give the logits of one pass")
        found, wanted = (_gradients(model, x[:, -14:].square().mean()) for x in (split, whole))
    _expect_gradients(found, wanted, "the gradient does not pass through the state")


@_causal_check
def long_rows(model: Any, ids: Tensor) -> None:
    """So does a row of hundreds of tokens, when its pieces end at and beside the edges of the usual chunks."""
    ids = _random_ids(model, 1, LONG)
    with torch.enable_grad():
        split, whole = _in_pieces(model, ids, EDGES)[0], model(ids).logits
        wrong = (~torch.isclose(split, whole, rtol=1e-4, atol=1e-4)).any(2)[0]
        _expect(split, whole, f"a long row read in pieces parts from one pass at token {wrong.byte().argmax()}")
        direction = torch.randn_like(whole)
        found, wanted = (_gradients(model, (x * direction).mean()) for x in (split, whole))
    _expect_gradients(found, wanted, "a long row read in pieces does not give the gradients of one pass")
    # Above, most pieces are short. Here a call has the length of a whole chunk, or one token more or less.
    for length in (edge for edge in EDGES if edge + 4 <= ids.shape[1]):
        logits = _in_pieces(model, ids[:, : length + 4], [length])[0]
        _expect(logits, whole[:, : length + 4], f"a call of {length} tokens gives the wrong logits or the wrong state")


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
    _expect_documents(model, ids, [[0, 9, 10, 25], [1, 30], [44]], CUTS)
    ids = _random_ids(model, ROWS, CHUNKS[-1] + LENGTH)
    starts = [[size + offset for size in CHUNKS if size + offset < ids.shape[1]] for offset in (-1, 0, 1)]
    _expect_documents(model, ids, starts, CHUNKS[2:])


@_check
def padding(model: Any, ids: Tensor) -> None:
    """Padding on the left, on the right or in between changes nothing, even where it fills whole chunks."""
    _expect_unpadded(model, ids, _short_mask(), CUTS)
    if model.causal:
        ids = _random_ids(model, ROWS, CHUNKS[-1] + LENGTH)
        place = torch.arange(ids.shape[1])
        left, chunks = place < min(129, len(place) // 2), (place >= 63) & (place < 256)
        gaps = [left, chunks, torch.isin(place, torch.tensor(EDGES))]
        _expect_unpadded(model, ids, ~torch.stack(gaps), CHUNKS[2:])


@_causal_check
def nan_in_padding(model: Any, ids: Tensor) -> None:
    """A mixer's padded inputs may hold anything, since it selects the real tokens and does not multiply by the mask."""
    mask = _short_mask()
    wanted = model(ids, mask=mask)
    wanted_next = model(ids, wanted.state).logits

    def fill(x: Any, arguments: Sequence[Any], value: float) -> Any:
        real = next((part.mask for part in arguments if isinstance(part, Context)), None)
        if real is None or not isinstance(x, Tensor) or real.shape != x.shape[:2]:
            return x
        return x.masked_fill(~real[..., None], value)

    # What a mixer gives on padding does not matter, so that is cleared before other layers see it.
    for mixer in (module for module in model.modules() if isinstance(module, Mixer)):
        mixer.register_forward_pre_hook(lambda _, given: (fill(given[0], given, torch.nan), *given[1:]))
        mixer.register_forward_hook(lambda _, given, output: (fill(output[0], given, 0), *output[1:]))
    remedy = " when it holds NaN; select with torch.where, as 0 × NaN is NaN"
    whole = model(ids, mask=mask)
    for logits, state in ((whole.logits, whole.state), _in_pieces(model, ids, mask=mask)):
        _expect(logits[mask], wanted.logits[mask], f"padding reaches real tokens{remedy}")
        _expect(model(ids, state).logits, wanted_next, f"padding reaches the state{remedy}")


@_causal_check
def split_rows(model: Any, ids: Tensor) -> str | None:
    """If the mixers set `context_parallel`, rows split over ranks give the logits, states and gradients of one rank."""
    try:
        model.check_split()
    except ModelError:
        return "context_parallel is not set"
    # Segments are longer than a chunk, then shorter than a convolution, and then too few for every rank to have one.
    for ranks, length, packed in ((2, 150, False), (3, 100, True), (3, 5, True), (3, 2, False)):
        ids, reset = _random_ids(model, 4, length + 16), None
        if packed:  # a document starts before the last cut, on it, after it, or nowhere
            cut = length * (ranks - 1) // ranks
            reset = torch.arange(length) == torch.tensor([cut - 1, cut, cut + 1, -1])[:, None]
        _expect_split(model, ranks, ids, reset)
    return None


def _expect_split(model: Any, ranks: int, ids: Tensor, reset: Tensor | None) -> None:
    """The first and last 8 tokens of `ids` are never split. They make the first state matter, and test the last."""
    before, middle, after = ids.tensor_split([8, -8], 1)
    direction, later_direction = (torch.randn(*x.shape, model.vocab_size) for x in (middle, after))

    @torch.enable_grad()
    def run(group: ContextGroup | None) -> tuple[Tensor, Tensor | None, Sequence[Tensor]]:
        split = Split(group, middle.shape[1]) if group else None
        sharing = copy.copy(model)  # the same layers, which stay out of training mode so that dropout is off
        sharing.training, sharing.split = True, split
        own_ids, own_reset, own_direction = map_tensors(
            split.own if split else Tensor.clone, (middle, reset, direction)
        )
        start = model(before).state
        output = sharing(own_ids, start if model.fixed_state else detach(start), reset=own_reset)
        loss, later = (output.logits * own_direction).sum() * (0 if split and split.spare else 1), None
        if model.fixed_state:  # a cache is not returned from split rows
            later = model(after, output.state).logits
            loss = loss + (later * later_direction).sum() / (group.size if group else 1)
        return output.logits, later, _gradients(model, loss)

    (logits, later, gradients), shares = run(None), on_ranks(ranks, run)
    claim = f"context_parallel is set, but {middle.shape[1]} tokens split over {ranks} ranks"
    joined = torch.cat([share[0] for share in shares[: middle.shape[1]]], 1)
    _expect(joined, logits, f"{claim} do not give the logits of one rank")
    for share in shares:
        _expect(share[1], later, f"{claim} do not leave each with the whole row's state")
    sums = [torch.stack(parts).sum(0) for parts in zip(*(share[2] for share in shares), strict=True)]
    _expect_gradients(sums, gradients, f"{claim} do not give the gradients of one rank")


@_causal_check
def reports(model: Any, ids: Tensor) -> None:
    """What layers report adds up to the same sums, however the tokens are divided into rows and pieces, or padded."""
    with torch.enable_grad():
        if (whole := model(ids).reports) is None:
            return
        parts = []
        for row in ids[:, None]:
            padded = model(row[:, :20], mask=torch.arange(20)[None] < 12)
            parts += [padded.reports, model(row[:, 12:], padded.state).reports]
    for kind, sums in enumerate(whole):
        for name, total in sums.items():
            if not all(part and name in part[kind] for part in parts):
                raise AssertionError(f"{name} is reported in some calls only; ranks would wait for each other")
            added, scale = torch.stack([part[kind][name] for part in parts]).sum(0), total.abs().max() + 1e-6
            complaint = f"{name} depends on how the batch is divided; a token's value may not involve other tokens'"
            _expect(added / scale, total / scale, complaint)


@_check
def bfloat16(model: Any, ids: Tensor) -> None:
    """With 16-bit weights, and under autocast, logits stay near float32's and gradients finite."""
    ids = _random_ids(model, 1, CHUNKS[-1] + LENGTH) if model.causal else ids
    narrow = copy.deepcopy(model).bfloat16()
    for weight, rounded in zip(model.parameters(), narrow.parameters(), strict=True):
        weight.copy_(rounded)
    wanted = _call(model, ids).logits
    for subject, how in ((narrow, "with bfloat16 weights"), (model, "under autocast")):
        with torch.enable_grad():
            with torch.autocast("cpu", torch.bfloat16, enabled=subject is model):
                logits = _in_pieces(subject, ids, CUTS[:2])[0] if model.causal else _call(subject, ids).logits
            found = _gradients(subject, logits.float().square().mean())
        if not all(x.isfinite().all() for x in (logits, *found)):
            raise AssertionError(f"{how}, a logit or a gradient is not finite")
        # The median, since rounding may rightly tip a choice or a threshold at a few tokens.
        gap = ((logits - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median()
        if gap > 0.05:
            raise AssertionError(f"{how}, the logits are {gap:.0%} from float32's; keep sums and states in float32")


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
    # The likeliest token can stay the same when the logits are wrong.
    decoder = Decoder(model.eval(), model(ids[:, :5]).state, LENGTH - 5)
    decoded = torch.stack([decoder(tokens).clone() for tokens in ids[:, 5:].unbind(1)], 1)
    _expect(decoded, model(ids).logits[:, 5:], "decoding does not give the logits of forward")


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
    """The loss is that of the logits, and with the layers' own losses it reaches every parameter."""
    targets = ids.roll(1, 0)
    with torch.enable_grad():
        output = _call(model, ids, targets=targets)
        sum(output.reports.losses.values() if output.reports else (), loss := output.loss_sum).backward()
    expected = torch.nn.functional.cross_entropy(_call(model, ids).logits.mT, targets, reduction="sum")
    _expect(loss, expected, "the fused loss is not that of the logits")
    for name, weight in model.named_parameters():
        if weight.requires_grad and (weight.grad is None or not weight.grad.any() or not weight.grad.isfinite().all()):
            raise AssertionError(f"{name} gets no gradient, or one that is not finite")
