"""`longzoo.trace`: what each layer holds, and how fast it forgets."""

import contextlib
import dataclasses
from collections import defaultdict
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ...models.base import LanguageModel, device_of
from ...models.errors import ModelError
from ...models.generation import evaluating
from ...models.layers import Attention, Context, Mixer
from ...models.layers.combined import SideBySide, branches
from ...models.state import memories
from ...utils.generation import encode_prompt
from ...utils.inference import text_tokenizer
from ...utils.plots import File, Line, Panel, plot_panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_NORMS = 1024  # for a layer, unless `every` asks for more


class LayerTrace(NamedTuple):
    """All but `hidden` are None for a layer that is not recurrent, and `log_decay` if its mixer gives none."""

    name: str
    hidden: Tensor  # (batch, length, width): the residual stream after the layer
    log_decay: Tensor | None = None  # (batch, length, heads or channels)
    state_norm: Tensor | None = None  # (batch, positions): the L2 norm after each of the trace's `positions`

    @property
    def decay(self) -> Tensor | None:
        """The share of its state that each head or channel keeps at each token."""
        return None if self.log_decay is None else self.log_decay.exp()

    @property
    def memory_length(self) -> Tensor | None:
        """(batch, heads or channels): the tokens over which it forgets all but 1/e, at its mean rate."""
        return None if self.log_decay is None else self.log_decay.nanmean(1).abs().reciprocal()


@dataclasses.dataclass(frozen=True, repr=False)
class Trace:
    layers: list[LayerTrace]
    positions: Tensor  # counted from 0
    state: Any  # after the last token

    def __getitem__(self, layer: int) -> LayerTrace:
        return self.layers[layer]

    def __len__(self) -> int:
        return len(self.layers)

    def __repr__(self) -> str:
        return f"Trace({', '.join(layer.name for layer in self.layers)})"

    def plot(self, file: File = None) -> "Figure":
        """Each layer's memory length and its state's norm. A `file` gets the picture, and a CSV beside it."""
        lengths = {index: own.memory_length for index, own in enumerate(self.layers) if own.memory_length is not None}
        norms = {layer.name: layer.state_norm for layer in self.layers if layer.state_norm is not None}
        if not norms:
            raise ModelError("this model has no recurrent layer, so there is no memory to plot")
        shares, panels = {"longest": 1.0, "median": 0.5, "shortest": 0.0}, []
        if lengths:
            lines = {
                f"{label} memory": Line(
                    [*lengths], *_mean(torch.stack([x.quantile(q, 1) for x in lengths.values()], 1))
                )
                for label, q in shares.items()
            }
            panels.append(Panel(lines, xlabel="layer", ylabel="memory length (tokens)", logy=True))
        shown = list(norms)[:: -(-len(norms) // 8)]  # more lines could not be told apart
        lines = {name: Line(self.positions, *_mean(norms[name])) for name in shown}
        return plot_panels(
            file, [*panels, Panel(lines, xlabel="position (tokens)", ylabel="state norm (L2)", logy=True)]
        )


@torch.no_grad()
def trace(
    model: LanguageModel, input_ids: Any, state: Any = None, *, every: int | None = None, **options: Any
) -> Trace:
    """Run `model` as in eval mode on a text, a row of ids or a batch of rows. `options` go to its call.

    The state's norm is taken after every `every` tokens: by default after each, up to 1,024 times.
    """
    ids = (
        encode_prompt(input_ids, text_tokenizer(model), model, state is not None)
        if isinstance(input_ids, str)
        else input_ids
    )
    ids = torch.atleast_2d(torch.as_tensor(ids, device=device_of(model)))
    length, every = ids.shape[-1], -(-ids.shape[-1] // MOST_NORMS) if every is None else every
    if not ids.numel() or every < 1:
        raise ModelError(f"trace needs at least one token and every ≥ 1, not {length} tokens and every={every}")
    hidden, inputs = defaultdict[int, list[Tensor]](list), defaultdict[int, list[Any]](list)

    def keep_output(index: int, _: nn.Module, __: Any, output: Any) -> None:
        stream = output if isinstance(output, Tensor) else output[0] + output[1] if len(output) > 2 else None
        if stream is not None:  # else a layer that leaves the stream alone
            hidden[index].append(stream.reshape(len(ids), -1, stream.shape[-1]))

    mixers = [_traced_part(block) for block in model.blocks()]
    with contextlib.ExitStack() as hooks, evaluating(model):
        for index, (block, mixer) in enumerate(zip(model.blocks(), mixers, strict=True)):
            hooks.enter_context(block.register_forward_hook(partial(keep_output, index)))
            if _is_recurrent(mixer):
                hooks.enter_context(mixer.register_forward_pre_hook(lambda _, args, at=index: inputs[at].append(args)))
        output = model(ids, state=state, last_only=True, **options) if model.causal else model(ids, **options)
        hooks.close()
        layers = [
            LayerTrace(
                f"{index} {type(mixers[index]).__name__}",
                torch.cat(parts, 1),
                *_replay(mixers[index], inputs[index], every),
            )
            for index, parts in hidden.items()
        ]
    return Trace(layers, torch.tensor([*range(every, length, every), length]) - 1, output.state)


def _traced_part(block: nn.Module) -> nn.Module:
    """A block's mixer. Of several side by side, it is the first recurrent one."""
    mixer = next((module for module in block.modules() if isinstance(module, Mixer)), None)
    return block if mixer is None else next(filter(_is_recurrent, branches(mixer)), mixer)


def _is_recurrent(part: nn.Module) -> bool:
    if not isinstance(part, Mixer) or isinstance(part, Attention | SideBySide):
        return False
    return part.fixed_state and bool(memories(part.blank_state, part))


def _replay(mixer: Any, calls: list[Any], every: int) -> tuple[Tensor | None, Tensor | None]:
    """A mixer's log decay, NaN on padding, and its state's norms, from the calls that the model made of it."""
    if not calls:
        return None, None
    _, state, context = calls[0]
    x = torch.cat([call[0] for call in calls], 1)
    flags = {name: [getattr(call[2], name) for call in calls] for name in ("reset", "mask")}
    whole = {name: torch.cat(parts, 1) for name, parts in flags.items() if parts[0] is not None}

    def context_of(span: slice) -> Context:
        own: Any = {name: flag[:, span] for name, flag in whole.items()}
        return dataclasses.replace(context, **own, fresh=False, _shared={})  # type: ignore[no-any-return]

    log_decay, norms = mixer.log_decay(x, state, context_of(slice(None))), []
    if log_decay is not None and "mask" in whole:
        log_decay = log_decay.masked_fill(~whole["mask"][..., None], torch.nan)
    for start in range(0, x.shape[1], every):
        state = mixer(x[:, start : start + every], state, context_of(slice(start, start + every)))[1]
        norms.append(torch.cat([part.flatten(1) for part in memories(state, mixer).values()], 1).norm(dim=1))
    return None if log_decay is None else log_decay.float(), torch.stack(norms, 1)


def _mean(rows: Tensor) -> tuple[Tensor, Tensor | None]:
    """Over the first axis, with its standard error."""
    return rows.mean(0), rows.std(0) / len(rows) ** 0.5 if len(rows) > 1 else None
