"""Keeps NaN and infinity inside the document that holds them.

A chunked kernel separates documents by zeros in a matrix, and 0 × NaN is NaN. So the first token of a document that is
not finite, and the rest of that document, are *tainted*: the kernel takes them for padding, and their outputs are set
to NaN afterwards. Backward does the same to the whole of a document that is tainted or whose gradients are not finite.

Flags here are (batch, 1 + length + 1): the state that enters, the tokens, and the state that leaves. A CPU looks at
them and skips the rest of the work if none is set. A GPU is never asked.
"""

from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .backend import implementation
from .registration import Kernel, needs_grad, untraced


def only(keep: Tensor | None, x: Any) -> Any:
    """`x`, (batch, length, ...) or None, with zeros for the tokens that `keep` leaves out."""
    return x if keep is None or x is None else x.where(_like(keep, x), 0)


def token_sums(x: Tensor) -> Tensor:
    """(batch, length, ...) -> (batch, length). A sum is the cheapest pass that a NaN or an infinity survives."""
    wide = torch.float32 if x.dtype == torch.float16 else None  # whose range a sum could leave
    return x.sum(tuple(range(2, x.dim())), dtype=wide) if x.dim() > 2 else x


def can_look(x: Tensor) -> bool:
    """Whether Python may branch on the values of `x`, which costs nothing on a CPU unless the call is being traced."""
    return x.is_cpu and untraced(x)


def isolate(
    run: Callable[..., Sequence[Tensor]], tokens: Sequence[Tensor | None], state: Tensor | None, reset: Tensor | None,
    mask: Tensor | None, *, causal: bool = True,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`run(*tokens, state)` for code that autograd differentiates. It gives an output per token, and any next state.

    The flags have the length of the first of `tokens`. A shorter tensor, like queries beside cached keys, belongs to
    the last tokens. Unless `causal`, a document is tainted as a whole.
    """
    sums = _sums(tokens, state, None)
    if can_look(sums) and bool(sums.isfinite().all()):
        tainted, outputs = None, run(*tokens, state)
        if not needs_grad(*outputs):
            return tuple(outputs)
    else:
        tainted = _spread(~sums.isfinite(), reset, mask, causal)
        keep = _kept(tainted, mask)
        outputs = run(*(only(keep, x) for x in tokens), only(~tainted[:, 0], state))
    return _Taint.apply(sums, tainted, reset, mask, outputs[0], outputs[1] if len(outputs) > 1 else None)  # type: ignore[no-any-return,no-untyped-call]


class _Taint(torch.autograd.Function):
    """Puts NaN in tainted outputs. NaN goes back to the inputs as the gradient of their `sums`, around the op."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        sums: Tensor, tainted: Tensor | None, reset: Tensor | None, mask: Tensor | None, y: Tensor, end: Tensor | None
    ) -> tuple[Tensor, ...]:
        if tainted is not None:
            y = y.masked_fill(_like(_real(tainted, mask), y), torch.nan)
            end = None if end is None else end.masked_fill(_like(tainted[:, -1], end), torch.nan)
        return (y.detach(),) if end is None else (y.detach(), end.detach())

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs[1:4])
        ctx.length = inputs[0].shape[1] - 2

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dend: Tensor | None = None) -> tuple[Tensor | None, ...]:
        tainted, reset, mask = ctx.saved_tensors
        bad = ~_sums([dy], None, dend, ctx.length).isfinite()
        if tainted is None and can_look(bad) and not bad.any():
            return None, None, None, None, dy, dend
        spoiled = _spread(bad if tainted is None else bad | tainted, reset, mask, causal=False)
        dsums = torch.where(_without_padding(spoiled, mask), torch.nan, 0.0)
        return dsums, None, None, None, only(_kept(spoiled, mask), dy), only(~spoiled[:, -1], dend)


class Packed(Kernel):
    """`kernel` for packed or padded rows, as an op of its own: `(*inputs, reset, mask, *constants, *options, causal)`.

    `schema` holds the arguments that `kernel` was made with. Its backends must take `keep=`, a contiguous
    (batch, length) bool or None, and read the `tokens` inputs and the outputs' gradients as zeros where that is false.
    The `scalars` inputs are small, and are zeroed here. An input `initial_state` makes the last output a state. The
    kernel itself must still separate the documents.
    """

    def __init__(
        self, kernel: Kernel, schema: dict[str, Any], *, tokens: Sequence[str], scalars: Sequence[str] = ()
    ) -> None:
        def fake(backend: str, *arguments: Any) -> tuple[Tensor, ...]:
            inputs, reset, _, rest = self._split(arguments)
            results = schema["fake"](backend, *inputs, *rest[:-2], rest[-1])
            return *results, self._no_flags(inputs[0], reset)

        own = {
            "constants": ", ".join(filter(None, ["Tensor? starts, Tensor? real", schema.get("constants")])),
            "options": ", ".join(filter(None, [schema.get("options"), "bool causal"])),
            "saved": schema.get("saved", 0) + 1,
            "fake": fake,
        }
        super().__init__(f"{kernel.op}_packed", **schema | own)
        names = [argument.split()[1] for argument in schema["inputs"].split(",")]
        self.op, self.kernel, self.saved = kernel.op, kernel, schema.get("saved", 0)
        self.tokens, self.scalars = [names.index(name) for name in tokens], [names.index(name) for name in scalars]
        self.state, self.log_decay = (names.index(x) if x in names else None for x in ("initial_state", "log_decay"))

    def kept(self, tensors: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        return self.kernel.kept(tensors, outputs)

    def _forward(self, backend: str, *arguments: Any) -> tuple[Tensor, ...]:
        inputs, reset, mask, (*rest, causal, save) = self._split(arguments)
        run, tainted = implementation(self.op, backend).forward, self._no_flags(inputs[0], reset)
        if reset is None:  # a row is one document
            return *run(*inputs, *rest, save, keep=_dense(mask)), tainted
        tokens = [inputs[i] for i in (*self.tokens, *self.scalars) if i != self.log_decay]
        if self.log_decay is not None and inputs[self.log_decay] is not None:
            tokens.append(inputs[self.log_decay].clamp(min=0))  # −∞ is a valid one
        state = None if self.state is None else inputs[self.state]
        bad = ~_sums(tokens, state, None, reset.shape[1]).isfinite()
        if backend == "cpu" and not bad.any():
            return *run(*inputs, *rest, save, keep=_dense(mask)), bad
        tainted = _spread(bad, reset, mask, causal)
        results = run(*self._cleaned(inputs, tainted), *rest, save, keep=_kept(tainted, mask))
        per_token = self.outputs - (self.state is not None)
        _fill_nan(backend, results[:per_token], _real(tainted, mask))
        _fill_nan(backend, [end[:, None] for end in results[per_token : self.outputs]], tainted[:, -1:])
        return *results, tainted

    def _gradients(self, backend: str, *arguments: Any) -> Any:
        upstream, tainted = list(arguments[: self.outputs]), arguments[-1]
        inputs, reset, mask, rest = self._split(arguments[self.outputs : -1])
        del rest[-1 - self.saved]  # causal
        run = implementation(self.op, backend).backward
        if reset is None:
            return run(*upstream, *inputs, *rest, keep=_dense(mask))
        dys, dend = (upstream, None) if self.state is None else (upstream[:-1], upstream[-1])
        bad = tainted | ~_sums(dys, None, dend, reset.shape[1]).isfinite()
        if backend == "cpu" and not bad.any():
            return run(*upstream, *inputs, *rest, keep=_dense(mask))
        spoiled = _spread(bad, reset, mask, causal=False)
        upstream = dys if dend is None else [*dys, only(~spoiled[:, -1], dend)]
        gradients = list(run(*upstream, *self._cleaned(inputs, spoiled), *rest, keep=_kept(spoiled, mask)))
        real = _real(spoiled, mask)
        for index, gradient in enumerate(gradients):
            if gradient is None or inputs[index] is None:
                continue
            if index in self.tokens or index in self.scalars:
                _fill_nan(backend, [gradient], real)
            else:  # the state's, or a weight's
                flags = spoiled[:, 0] if index == self.state else real.any()
                gradients[index] = gradient.masked_fill(_like(flags, gradient), torch.nan)
        return gradients

    def _split(self, arguments: Sequence[Any]) -> tuple[list[Any], Tensor | None, Tensor | None, list[Any]]:
        reset, mask, *rest = arguments[self.inputs :]
        return list(arguments[: self.inputs]), reset, mask, rest

    def _cleaned(self, inputs: list[Any], tainted: Tensor) -> list[Any]:
        """The inputs, with zeros for the tainted parts of those that a backend does not select itself."""
        keep = dict.fromkeys(self.scalars, ~tainted[:, 1:-1]) | {self.state: ~tainted[:, 0]}
        return [only(keep.get(index), x) for index, x in enumerate(inputs)]

    @staticmethod
    def _no_flags(like: Tensor, reset: Tensor | None) -> Tensor:
        """Room for the flags, which only rows with resets need."""
        return like.new_empty((0,) if reset is None else (len(reset), reset.shape[1] + 2), dtype=torch.bool)


def _sums(
    tokens: Iterable[Tensor | None], start: Tensor | None, end: Tensor | None, length: int | None = None
) -> Tensor:
    """(batch, 1 + length + 1), finite where everything is. `length` is by default that of the first of `tokens`."""
    each = [token_sums(x) for x in tokens if x is not None]
    length = each[0].shape[1] if length is None else length
    each = [x if x.shape[1] == length else pad(x, (length - x.shape[1], 0)) for x in each]
    total = sum(each[1:], each[0])
    ends = [each[0].new_zeros(len(each[0]), 1) if x is None else token_sums(x[:, None]) for x in (start, end)]
    return torch.cat([ends[0], total, ends[1]], 1)


def _spread(bad: Tensor, reset: Tensor | None, mask: Tensor | None, causal: bool) -> Tensor:
    """The places from a `bad` one to the end of its document, or all of that document. Padding is never bad."""
    bad = _without_padding(bad, mask)
    documents = torch.zeros_like(bad, dtype=torch.int64) if reset is None else pad(reset, (1, 1)).cumsum(1)
    onward = documents.where(bad, -1).cummax(1).values == documents
    if causal:
        return onward
    return onward | (documents.where(bad, bad.shape[1]).flip(1).cummin(1).values.flip(1) == documents)


def _without_padding(flags: Tensor, mask: Tensor | None) -> Tensor:
    return flags if mask is None else flags & pad(mask, (1, 1), value=True)


def _real(flags: Tensor, mask: Tensor | None) -> Tensor:
    """(batch, length): the real tokens that are flagged."""
    return _without_padding(flags, mask)[:, 1:-1]


def _kept(flags: Tensor, mask: Tensor | None) -> Tensor:
    """(batch, length): the real tokens that are not flagged."""
    return _real(~flags, mask).contiguous()


def _like(flags: Tensor, x: Tensor) -> Tensor:
    """`flags`, of rows or of tokens, with the axes of `x`, which may hold only the last tokens."""
    if flags.dim() == 2:
        flags = flags[:, flags.shape[1] - x.shape[1] :]
    return flags.reshape(*flags.shape, *[1] * (x.dim() - flags.dim()))


def _dense(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask.contiguous()


def _fill_nan(backend: str, tensors: Iterable[Tensor], flags: Tensor) -> None:
    for x in tensors:
        if backend == "triton" and x.is_contiguous():  # torch would read and write all of it
            import_module(".gpu_isolation", __package__).fill_nan(x, _like(flags, x).contiguous())
        else:
            x.masked_fill_(_like(flags, x), torch.nan)
