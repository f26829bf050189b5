"""Registration with `torch.library`, which is what autograd, activation checkpointing and `torch.compile` see."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from .backend import implementation

_LIBRARY = torch.library.Library("longzoo", "DEF")
_PLAIN = {Tensor, torch.nn.Parameter, type(None)}


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register `torch.ops.longzoo.<name>`. `fake` takes the same arguments and only allocates the results."""
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"longzoo::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.longzoo, name).default


def eager(
    name: str, run: Callable[..., Any], setup: Callable[..., None], differentiate: Callable[..., Any]
) -> Callable[..., Any]:
    """A registered op's three functions as a plain autograd function, with far less overhead. For `untraced`."""

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = run(*inputs)
        setup(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
    function: Any = type(f"longzoo_{name}", (torch.autograd.Function,), methods)
    return cast(Callable[..., Any], super(torch.autograd.Function, function).apply)  # past what only functorch needs


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and True in [tensor is not None and tensor.requires_grad for tensor in tensors]


def untraced(*tensors: Tensor | None) -> bool:
    """Whether these tensors have real memory and nothing is watching, so that a call may skip torch's dispatcher."""
    return (
        not torch.compiler.is_compiling()
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._is_tracing()
        and _PLAIN.issuperset(map(type, tensors))
    )


class Kernel:
    """A differentiable op whose backends, `<op>/cpu.py` and `<op>/gpu.py`, have these two functions:

        forward(*inputs, *constants, *options, save) -> (*outputs, *saved)
        backward(*output_gradients, *inputs, *constants, *options, *saved) -> one gradient per input

    `inputs` (differentiable tensors), `constants` (other tensors) and `options` (numbers) are pieces of a schema.
    `saved` counts the further tensors that backward needs; with `save` false none follows, and they may be empty.
    `fake(backend, *inputs, *constants, *options, save)` allocates what forward returns.

    Arguments come with any strides, zero included, and each in its own type. Results are new and contiguous.
    A gradient is None where its input is, and may be float32: it is cast to its input's type afterwards.
    """

    def __init__(
        self,
        op: str,
        *,
        inputs: str,
        constants: str = "",
        options: str = "",
        outputs: int,
        saved: int = 0,
        fake: Callable[..., Sequence[Tensor]],
    ) -> None:
        self.op, self.outputs = op, outputs
        self.inputs = inputs.count("Tensor")
        self.tensors = self.inputs + constants.count("Tensor")
        arguments = [piece for piece in (inputs, constants, options) if piece]
        forward = ", ".join(["str backend", *arguments, "bool save"])
        gradients = [f"Tensor gradient{i}" for i in range(outputs)]
        backward = ", ".join(["str backend", *gradients, *arguments, *(f"Tensor saved{i}" for i in range(saved))])
        self.forward_op = define(op, f"({forward}) -> {_tensors(outputs + saved)}", self._forward, fake)
        self.backward_op = define(
            f"{op}_backward", f"({backward}) -> {_tensors(self.inputs)}", self._backward, self._fake_backward
        )
        torch.library.register_autograd(self.forward_op, self._differentiate, setup_context=self._setup, lib=_LIBRARY)
        self._eager = eager(op, self._forward, self._setup, self._differentiate)

    def __call__(self, backend: str, *arguments: Any) -> tuple[Tensor, ...]:
        """The outputs for `(*inputs, *constants, *options)`."""
        return self.results(backend, *arguments)[: self.outputs]

    def results(self, backend: str, *arguments: Any) -> tuple[Tensor, ...]:
        """The outputs, then the saved tensors."""
        save = needs_grad(*arguments[: self.inputs])
        if not untraced(*arguments[: self.tensors]):
            return tuple(self.forward_op(backend, *arguments, save))
        return tuple((self._eager if save else self._forward)(backend, *arguments, save))

    def kept(self, tensors: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """The `(*inputs, *constants)` that backward gets. A subclass may put an output in the place of some."""
        return tensors

    def spread(self, gradients: list[Tensor | None], given: Sequence[bool]) -> list[Tensor | None]:
        """Undo `kept`: the gradients of forward's inputs, of which the `given` ones were not None."""
        return gradients

    def _forward(self, backend: str, *arguments: Any) -> tuple[Tensor, ...]:
        return tuple(implementation(self.op, backend).forward(*arguments))

    def _gradients(self, backend: str, *arguments: Any) -> Any:
        return implementation(self.op, backend).backward(*arguments)

    def _backward(self, backend: str, *arguments: Any) -> tuple[Tensor, ...]:
        gradients = self._gradients(backend, *arguments)
        inputs = arguments[self.outputs : self.outputs + self.inputs]
        return tuple(
            arguments[0].new_empty(0) if tensor is None else gradient.to(tensor.dtype).contiguous()
            for tensor, gradient in zip(inputs, gradients, strict=True)
        )

    def _fake_backward(self, backend: str, *arguments: Any) -> tuple[Tensor, ...]:
        inputs = arguments[self.outputs : self.outputs + self.inputs]
        return tuple(arguments[0].new_empty(0) if x is None else x.new_empty(x.shape) for x in inputs)

    def _setup(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.backend, *arguments, _ = inputs
        tensors, ctx.options = arguments[: self.tensors], arguments[self.tensors :]
        outputs, saved = output[: self.outputs], output[self.outputs :]
        ctx.given = [tensor is not None for tensor in tensors[: self.inputs]]
        ctx.outputs = [(tensor.shape, tensor.dtype, tensor.device) for tensor in outputs]
        ctx.set_materialize_grads(False)  # or autograd would fill a tensor of zeros for each saved one
        ctx.mark_non_differentiable(*saved)
        ctx.save_for_backward(*self.kept(tensors, outputs), *saved)

    def _differentiate(self, ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_order(self.op)
        stored = ctx.saved_tensors
        tensors, saved = stored[: self.tensors], stored[self.tensors :]
        filled = [
            torch.zeros(shape, dtype=dtype, device=device) if gradient is None else gradient
            for gradient, (shape, dtype, device) in zip(upstream, ctx.outputs, strict=False)
        ]
        arguments = (*filled, *tensors, *ctx.options, *saved)
        if untraced(*filled, *stored):  # autograd casts each to its input's type
            results = self._gradients(ctx.backend, *arguments)
        else:
            results = self.backward_op(ctx.backend, *arguments)
        gradients = [None if tensor is None else result for result, tensor in zip(results, tensors, strict=False)]
        others = self.tensors - self.inputs + len(ctx.options) + 1
        return None, *self.spread(gradients, ctx.given), *[None] * others


class KeepsOutputs(Kernel):
    """Its last constants are None in forward, and the outputs in backward."""

    def kept(self, tensors: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        return *tensors[: -len(outputs)], *outputs


def refuse_second_order(op: str) -> None:
    """Call from a backward that autograd cannot see into."""
    if torch.is_grad_enabled():
        raise RuntimeError(f'the {op} kernels have no second derivative; for create_graph=True use backend="reference"')


def _tensors(count: int) -> str:
    return f"({', '.join(['Tensor'] * count)})"
