"""The causal language model: embeddings, one stack and a head."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .base import (
    IGNORE,
    LanguageModel,
    Output,
    Teaching,
    apply_head,
    check_inputs,
    check_shapes,
    device_of,
    taught_output,
)
from .errors import ModelError
from .layers import Context, Linear, Mixer, Stack
from .layers.combined import branches
from .layers.mixer import Reporting
from .layers.multipliers import scaled
from .layers.reports import Reports
from .layers.split import Split
from .layers.steps import Steps, has_steps
from .state import fits, tensors

BYTES: dict[str, Any] = dict(vocab_size=257, bos_token_id=None, eos_token_id=256, pad_token_id=None)


class CausalModel(LanguageModel):
    """A subclass chooses the stack and the initialisation. The state has an entry per layer."""

    embedding_multiplier = logit_multiplier = 1.0

    def __init__(self, config: Any, backbone: Stack, *, tied: bool) -> None:
        super().__init__(config)
        self.backbone = backbone
        self.vocab_size, self.width = self.get_input_embeddings().weight.shape
        self.reserved_ids = range(config.vocab_size, self.vocab_size)  # rows that pad the vocabulary
        self.fixed_state = all(mixer.fixed_state for mixer in backbone.mixers())
        self.lm_head = Linear(self.width, self.vocab_size, bias=False, device="meta" if tied else None)
        if tied:
            self.lm_head.weight = self.get_input_embeddings().weight
        self.init_weights()

    def forward(
        self,
        input_ids: Tensor | None = None,
        state: Any = None,
        *,
        inputs_embeds: Tensor | None = None,
        targets: Tensor | None = None,
        reset: Tensor | None = None,
        mask: Tensor | None = None,
        last_only: bool = False,
        output_hidden_states: bool = False,
        teaching: Teaching | None = None,
        **options: Any,
    ) -> Output:
        """All of (batch, length). `reset` marks the first tokens of documents and `mask` the real tokens.

        `last_only` keeps the last position's logits. With `targets` there are none, and the loss covers all positions.
        With `teaching` as well, the loss is the KL divergence from a teacher, wherever there is a target.
        """
        targets, mask = take_transformers_names(options, targets, mask)
        hidden = embed(self.get_input_embeddings(), self.vocab_size, self.width, input_ids, inputs_embeds)
        check_shapes(hidden.shape[:2], targets=targets, reset=reset, mask=mask)
        reset, mask = (None if flags is None else flags.bool() for flags in (reset, mask))
        split = self._split_of_call(hidden.shape[1], reset, mask)
        if mask is not None:
            hidden = hidden.where(mask[..., None], 0)  # the weights' gradients sum over the padding too
            reset = None if reset is None else reset & mask
            targets = None if targets is None else targets.masked_fill(~mask, IGNORE)
        length, last_only = hidden.shape[1], last_only and targets is None
        streams: list[Tensor] | None = [] if output_hidden_states else None
        reporting = self._reporting(hidden.shape[:2], mask)
        fresh = state is None and not split
        context = Context(reset, mask, fresh, split=split, ids=input_ids, streams=streams, reporting=reporting)
        hidden, state = self.read(hidden, state, context, last_only and streams is None, **options)
        if teaching is not None and targets is not None:
            output = taught_output(self.lm_head, hidden, state, targets, teaching)
        else:
            output = apply_head(self.lm_head, hidden[:, -1:] if last_only else hidden, state, targets)
        if reporting and any(reporting.reports):
            output = output._replace(reports=reporting.reports)
            if self.listener:
                self.listener.calls.append(reporting.reports)
        if not streams:
            return output
        # `read` may have run the stack on one slice of the rows after another, and may have padded the last.
        count = len(self.backbone.layers) + 1
        return output._replace(hidden_states=tuple(torch.cat(streams[i::count], 1)[:, :length] for i in range(count)))

    def _reporting(self, tokens: torch.Size, mask: Tensor | None) -> Reporting | None:
        """Layers report only in a call that can be learned from."""
        if not torch.is_grad_enabled():
            return None
        if self.listener and (real := self.listener.real) is not None and real.shape == tokens:
            mask = real if mask is None else mask & real
        return Reporting(Reports.blank(), tokens, mask)

    def _split_of_call(self, length: int, reset: Tensor | None, mask: Tensor | None) -> Split | None:
        if self.split is None or not self.training:
            return None
        if mask is not None:
            raise ModelError("rows that are split over ranks cannot have a mask; pad them on the right instead")
        if length != (expected := self.split.stop - self.split.start):
            raise ModelError(
                f"the rows are split over ranks and this rank's segment has {expected} tokens, but the model was "
                f"called on {length}; call it on all of the batch's input_ids"
            )
        return self.split.with_resets(reset)

    def read(self, hidden: Tensor, state: Any, context: Context, last_only: bool) -> tuple[Tensor, Any]:
        """From embeddings to what the head reads, and the next state."""
        if state is not None:
            self.check_state(state, len(hidden))
        if hidden.shape[1] == 0:  # which a mixer need not provide for
            return hidden, self.zero_state(len(hidden), hidden.device) if state is None else state
        keep = self.fixed_state if context.split else self.caches_in_training or not self.training
        hidden, state = self.backbone(scaled(hidden, self.embedding_multiplier), state, context, keep_state=keep)
        return scaled(hidden, self.logit_multiplier), state

    def step_context(self, dtype: torch.dtype) -> Context:
        """What `read` gives the layers for one more token. A `read` without it gets no fast decoding."""
        return Context()

    def _steps(self, state: Any, length: int) -> "_Steps | None":
        """For `Decoder`."""
        reader = next(kind for kind in type(self).__mro__ if "read" in vars(kind))
        stock = "step_context" in vars(reader) and "read" not in vars(self) and has_steps(self.backbone)
        return _Steps(self, state, length) if stock else None

    def get_input_embeddings(self) -> nn.Embedding:
        assert self.backbone.embeddings is not None
        return self.backbone.embeddings

    def zero_state(self, batch: int, device: torch.device | str | None = None) -> tuple[Any, ...]:
        return self.backbone.zero_state(batch, torch.device(device or device_of(self)))

    def check_state(self, state: Any, batch: int) -> None:
        if torch.compiler.is_compiling():
            return
        mixers = self.backbone.mixers()
        if not isinstance(state, tuple | list) or len(state) != len(mixers):
            raise ModelError(f"state must be an earlier output's state, with an entry for each of {len(mixers)} layers")
        for index, (own, mixer) in enumerate(zip(state, mixers, strict=True)):
            if not fits(own, mixer.blank_state, batch, mixer.fixed_state):
                if len(rows := {x.shape[:1] for x in tensors(state)} - {(batch,)}) == 1 and index == 0:
                    raise ModelError(f"the state holds {rows.pop().numel()} rows, but the input has {batch}")
                found, zero = ([tuple(x.shape) for x in tensors(s)] for s in (own, self.zero_state(batch)[index]))
                raise ModelError(
                    f"the state of layer {index} ({type(mixer).__name__}) has shapes {found}, "
                    f"which do not fit its zero state, {zero}"
                )

    def check_split(self) -> None:
        for mixer in self._branches():
            if not mixer.context_parallel:
                raise ModelError(
                    f"the mixer {type(mixer).__name__} cannot split its rows over ranks: "
                    "it does not set context_parallel, as docs/your-layer.md describes"
                )

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.backbone.layers)

    def flops_per_token(self, length: int) -> float:
        return self.backbone.flops_per_token(length) + 6.0 * self.width * self.vocab_size

    @property
    def flops_estimated(self) -> bool:
        counts = [getattr(type(part), "flops_per_token", None) for part in (*self._branches(), *self.backbone.mlps())]
        return None in counts or Mixer.flops_per_token in counts

    def _branches(self) -> list[Mixer]:
        return [branch for mixer in self.backbone.mixers() for branch in branches(mixer)]


class _Steps(Steps):
    """From ids to logits."""

    def __init__(self, model: CausalModel, state: Any, length: int) -> None:
        super().__init__(model.backbone, state, length, model.lm_head, model.logit_multiplier, model.step_context)
        self.model = model

    def __call__(self, x: Tensor) -> Tensor:
        model = self.model
        embedded = embed(model.get_input_embeddings(), model.vocab_size, model.width, x[:, None], None)
        self.ids = x[:, None]
        return super().__call__(scaled(embedded[:, 0], model.embedding_multiplier))


def take_transformers_names(
    options: dict[str, Any], targets: Tensor | None, mask: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """Targets and mask, from `labels` and `attention_mask` if those are given, as by peft. They leave `options`."""
    if options.pop("output_attentions", None):
        raise ModelError("output_attentions is transformers' own; longzoo.trace gives what the layers hold")
    options.pop("return_dict", None)
    mask = mask if (given := options.pop("attention_mask", None)) is None else given
    if (labels := options.pop("labels", None)) is not None:
        targets = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORE)
    return targets, mask


def embed(
    look_up: Callable[[Tensor], Tensor], vocab_size: int, width: int, ids: Tensor | None, embeds: Tensor | None
) -> Tensor:
    """The input, (batch, length, width), from whichever of the two forms it came in."""
    if ids is not None and embeds is None:
        check_inputs(ids, vocab_size)
        return look_up(ids)
    if embeds is None or ids is not None:
        raise ModelError("give either input_ids or inputs_embeds")
    if embeds.dim() != 3 or embeds.shape[2] != width or not embeds.is_floating_point():
        raise ModelError(
            f"inputs_embeds must be (batch, length, {width}) floats, not {embeds.dtype} {tuple(embeds.shape)}"
        )
    return embeds


def blank_embeddings(vocab_size: int, width: int, padding_id: int | None = None) -> nn.Embedding:
    """For `init_weight` to fill."""
    return nn.Embedding(vocab_size, width, padding_id, _weight=torch.empty(vocab_size, width))
