"""MEGABYTE (Yu et al. 2023): a large global transformer over patches of P bytes, and a small local one inside each.

The work is laid out in *slots*. Slot i of a document reads byte i − 1 and predicts byte i, so slot 0 reads padding and
n ids make n + 1 slots. Slots kP…kP + P − 1 form patch k. When a patch opens, the global stack reads the P bytes before
it, and its output, cut in P, conditions the patch's slots. Attention is K × K over K patches and P × P inside each.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .base import IGNORE, Output, apply_head, check_shapes, device_of
from .causal import embed, take_transformers_names
from .config import require_positive
from .errors import ModelError
from .formats.megabyte import MegabyteFormat
from .layers import MLP, Attention, AttentionConfig, Block, Context, LayerNorm, Linear, Stack
from .layers.steps import Steps, has_steps
from .state import select


@dataclass(frozen=True)
class MegabyteConfig:
    """The names and defaults are those of shjwudp/megabyte, which has a class for each variant."""

    variant: Literal["alibi", "paper"] = "alibi"  # "paper" learns its positions
    V: int = 512  # ids: the 256 bytes, then reserved ones
    P: int = 8  # bytes per patch
    D_G: int = 128  # global width per byte: the global stack is P × D_G wide
    D_L: int = 256  # local width
    T_MAX: int | None = 2048  # rows of the paper variant's position table
    g_nlayers: int = 12
    g_nheads: int = 16
    l_nlayers: int = 6
    l_nheads: int = 4
    initializer_range: float = 0.02
    pad_id: int = 257
    eos_token_id: int = 258

    def __post_init__(self) -> None:
        require_positive(self, "P", "D_G", "D_L", "g_nlayers", "g_nheads", "l_nlayers", "l_nheads")
        require_positive(self, "initializer_range", or_zero=True)
        if self.g_nheads > self.P * self.D_G or self.l_nheads > self.D_L:
            raise ModelError("a stack has more heads than channels: g_nheads is over P × D_G, or l_nheads over D_L")
        if self.pad_id == self.eos_token_id or not all(256 <= i < self.V for i in (self.pad_id, self.eos_token_id)):
            raise ModelError(f"pad_id and eos_token_id must differ, and lie from 256 to V − 1 = {self.V - 1}")
        if self.variant == "paper" and (self.T_MAX or 0) < self.P:
            raise ModelError(f"the paper variant needs a position table: T_MAX must be at least P, not {self.T_MAX}")

    @staticmethod
    def sized(key: str, size: int, c: Any) -> dict[str, Any]:
        """Both are the global stack's."""
        if key == "d_model" and size % max(c.P, 1):
            raise ModelError(f"d_model is the width of a patch of P bytes, so {c.P} must divide it, but it is {size}")
        return {"g_nlayers": size} if key == "n_layer" else {"D_G": size // max(c.P, 1)}


def _small(patch: int, widths: tuple[int, int], layers: tuple[int, int], heads: tuple[int, int]) -> MegabyteConfig:
    """Adafactor's steps are a share of the weights, so narrow models learn slowly from the usual 0.02."""
    spread = round((patch * widths[0]) ** -0.5, 2)
    return MegabyteConfig("alibi", 264, patch, *widths, 2048, layers[0], heads[0], layers[1], heads[1], spread)


PRESETS = {
    "megabyte-tiny": _small(4, widths=(24, 48), layers=(2, 2), heads=(4, 2)),
    "megabyte-2m": _small(4, widths=(48, 96), layers=(4, 2), heads=(6, 3)),
    "megabyte-10m": _small(8, widths=(48, 128), layers=(6, 3), heads=(6, 4)),
    "megabyte-130m": MegabyteConfig(D_G=96, D_L=512, T_MAX=None, g_nheads=12, l_nheads=8),  # 88.6 M, despite the name
    "megabyte-benchmark": MegabyteConfig(),
    "megabyte-benchmark-paper": MegabyteConfig("paper"),
}


class MegabyteState(NamedTuple):
    slots: Tensor  # (batch, 1): how many the open document has
    recent: Tensor  # (batch, P − 1, width): what the last slots read
    patch: Tensor  # (batch, P, D_G): the global output for the open patch
    hidden: Tensor  # (batch, 1, D_L): the last slot's output
    global_stack: Any
    local_stack: Any


class Slots(NamedTuple):
    """One call's slots, each row's at its left. While all rows move in step, `real` and `of_token` are None."""

    inputs: Tensor  # (batch, slots, width): what each reads
    position: Tensor  # (batch, slots): its number in its document
    fresh: bool  # no slot has run before
    room: int = 0  # in step: the slots left in the open patch
    real: Tensor | None = None  # (batch, slots)
    of_token: Tensor | None = None  # (batch, length + 1): how many slots have run before the first id, and after each


def _take(x: Tensor, index: Tensor) -> Tensor:
    """Each row's own (batch, n) entries of (batch, length, width)."""
    return x.gather(1, index[..., None].expand(-1, -1, x.shape[2]))


def _transformer(width: int, layers: int, heads: int, alibi: bool, window: int | None = None) -> Stack:
    """Multi-query attention and GELU, with no final norm."""
    positions: Any = "alibi" if alibi else "none"
    attention = AttentionConfig(width, heads, 1, width // heads, positions, window=window, projections=("q", "kv"))
    return Stack(
        Block(LayerNorm(width), Attention(attention), LayerNorm(width), MLP(width, 4 * width, True, "gelu"))
        for _ in range(layers)
    )


class _SideBySide(nn.ModuleList):
    def forward(self, ids: Tensor) -> Tensor:
        return torch.cat([table(ids) for table in self], -1)


class Megabyte(MegabyteFormat):
    family = "megabyte"
    config_class = MegabyteConfig
    config: MegabyteConfig
    presets: ClassVar[Mapping[str, MegabyteConfig]] = PRESETS
    predicts_first = True

    def __init__(self, config: MegabyteConfig) -> None:
        super().__init__(config)
        c, alibi = config, config.variant == "alibi"
        self.vocab_size, self.width = c.V, c.D_G if alibi else c.D_G + c.D_L
        self.reserved_ids = [i for i in range(256, c.V) if i != c.eos_token_id]
        self.byte_ids = {"eos_id": c.eos_token_id, "pad_id": c.pad_id}
        self.embedding = nn.Embedding(c.V, c.D_G)
        if alibi:
            self.embedding_to_local = Linear(c.D_G, c.D_L, bias=True)
        else:
            assert c.T_MAX is not None
            self.max_length = c.T_MAX // c.P * c.P - 1
            self.position_embedding = nn.Embedding(c.T_MAX, c.D_G)
            self.local_embedding = nn.Embedding(c.V, c.D_L)
        self.global_stack = _transformer(c.P * c.D_G, c.g_nlayers, c.g_nheads, alibi)
        self.global_to_local = Linear(c.D_G, c.D_L, bias=True)
        self.local_stack = _transformer(c.D_L, c.l_nlayers, c.l_nheads, alibi, window=c.P)
        self.head = Linear(c.D_L, c.V, bias=True)
        self.init_weights()

    def forward(
        self,
        input_ids: Tensor | None = None,
        state: MegabyteState | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        targets: Tensor | None = None,
        reset: Tensor | None = None,
        mask: Tensor | None = None,
        last_only: bool = False,
        with_first: bool = False,
        output_hidden_states: bool = False,
        **options: Any,
    ) -> Output:
        """`with_first` puts the prediction of the first id in front, so logits and targets are one longer than ids.

        `model(x[:, :-1], targets=x, with_first=True)` thus trains on all of x. `reset` starts a new grid of patches.
        Where `mask` is False, the logits repeat those before and the target is ignored. The two stacks have different
        lengths, so `hidden_states` holds only what the head reads.
        """
        targets, mask = take_transformers_names(options, targets, mask)
        if options:
            raise TypeError(f"forward() got an unexpected keyword argument {min(options)!r}")
        inputs = embed(self.get_input_embeddings(), self.vocab_size, self.width, input_ids, inputs_embeds)
        batch, length, _ = inputs.shape
        check_shapes((batch, length), reset=reset, mask=mask)
        check_shapes((batch, length + with_first), targets=targets)
        if state is None:
            state, counts = self.zero_state(batch, inputs.device), [0]
        else:
            self.check_state(state, batch)
            counts = state.slots.flatten().tolist()
        padding = self.get_input_embeddings()(state.slots.new_full((1, 1), self.config.pad_id))
        slots = self._lay_out(torch.cat((padding.expand(batch, 1, -1), inputs), 1), state, counts, reset, mask)
        hidden = state.hidden.to(inputs.dtype)
        if slots.position.shape[1]:
            outputs, state = self._run(slots, padding, state)
            hidden = torch.cat((hidden, outputs), 1)
        hidden = hidden[:, -length - 1 :] if slots.of_token is None else _take(hidden, slots.of_token)
        state = state._replace(hidden=hidden[:, -1:].clone())
        if last_only and targets is None:
            hidden = state.hidden
        elif not with_first:
            hidden = hidden[:, 1:]
        if targets is not None and mask is not None:
            targets = targets.masked_fill(pad(~mask.bool(), (int(with_first), 0)), IGNORE)
        output = apply_head(self.head, hidden, state, targets)
        return output._replace(hidden_states=(hidden,)) if output_hidden_states else output

    def get_input_embeddings(self) -> Any:
        """The paper variant has a table for each stack, and its embeddings are the two side by side."""
        if self.config.variant == "alibi":
            return self.embedding
        return _SideBySide([self.embedding, self.local_embedding])

    def _lay_out(
        self, inputs: Tensor, state: MegabyteState, counts: list[int], reset: Tensor | None, mask: Tensor | None
    ) -> Slots:
        """Put a slot 0 before each document and drop the padding. `inputs` begins with what a slot 0 reads."""
        (batch, length, _), device = inputs.shape, inputs.device
        fresh, rooms = not any(counts), {-count % self.config.P for count in counts}
        if reset is None and mask is None and len(rooms) == 1:
            position = state.slots + torch.arange(length - 1 + fresh, device=device)
            return Slots(inputs if fresh else inputs[:, 1:], position, fresh, rooms.pop())

        real = torch.ones(batch, length - 1, dtype=torch.bool, device=device) if mask is None else mask.bool()
        starts = torch.zeros_like(real) if reset is None else reset.bool() & real
        of_token = int(fresh) + pad(real.long() + starts, (1, 0)).cumsum(1)
        place = torch.arange(int(of_token.max()), device=device)
        # Column 0 takes what is not wanted, so column n is slot n − 1.
        blank = of_token.new_zeros(batch, len(place) + 1)
        source = blank.scatter(1, of_token[:, 1:] * real, torch.arange(1, length, device=device).expand_as(real))[:, 1:]
        opens = blank.scatter(1, (of_token[:, 1:] - 1) * starts, 1)[:, 1:]
        count, is_slot = state.slots + place, place < of_token[:, -1:]
        position = (count - (count * opens).cummax(1).values) * is_slot
        return Slots(_take(inputs, source), position, fresh, 0, is_slot, of_token)

    def _run(self, slots: Slots, padding: Tensor, state: MegabyteState) -> tuple[Tensor, MegabyteState]:
        """The local stack's output for each slot, (batch, slots, D_L)."""
        c, inputs, position, real = self.config, slots.inputs, slots.position, slots.real
        if self.max_length is not None and (longest := int(position.max())) > self.max_length:
            raise ModelError(
                f"a sequence of {longest} ids is too long for the position table: with T_MAX = {c.T_MAX} the paper "
                f"variant reads at most {self.max_length}. The alibi variant has no limit"
            )
        offset = position % c.P
        opens = offset == 0 if real is None else (offset == 0) & real
        stream = torch.cat((state.recent.to(inputs.dtype), inputs), 1)
        patches, global_state = self._run_global(stream, padding, slots, opens, state)  # (batch, patches × P, D_G)
        patch_start = opens.cumsum(1) * c.P
        context = self.global_to_local(_take(patches, patch_start + offset))
        if c.variant == "alibi":
            local_in = context.to(patches.dtype) + self.embedding_to_local(inputs)
        else:
            local_in = context + padding.where(opens[..., None], inputs)[..., c.D_G :]
        outputs, local_state = self._run_local(local_in, slots, opens, state.local_stack)

        within = torch.arange(c.P, device=inputs.device)
        added = torch.full_like(state.slots, inputs.shape[1]) if real is None else real.sum(1, keepdim=True)
        return outputs, state._replace(
            slots=torch.cat((state.slots, position + 1), 1).gather(1, added),
            recent=_take(stream, added + within[:-1]),
            patch=_take(patches, patch_start[:, -1:] + within),
            global_stack=global_state,
            local_stack=local_state,
        )

    def _run_global(
        self, stream: Tensor, padding: Tensor, slots: Slots, opens: Tensor, state: MegabyteState
    ) -> tuple[Tensor, Any]:
        """Advance once for each patch that `opens`. The result begins with the patch that was already open."""
        c, earlier = self.config, state.patch.to(stream.dtype)
        if slots.real is None:
            openers = torch.arange(opens.shape[1], device=opens.device)[slots.room :: c.P].expand(len(opens), -1)
        else:
            openers = (~opens).byte().argsort(dim=1, stable=True)[:, : int(opens.sum(1).max())]
        if openers.shape[1] == 0:
            return earlier, state.global_stack
        within, position = torch.arange(c.P, device=opens.device), slots.position.gather(1, openers)
        read = _take(stream, (openers[..., None] + within).flatten(1)).unflatten(1, (-1, c.P))
        embedded = padding.where(position[..., None, None] == 0, read)[..., : c.D_G]  # (batch, patches, P, D_G)
        if c.variant == "paper":
            embedded = embedded + self.position_embedding(position[..., None] // c.P * c.P + within)
        mask = None if slots.real is None else opens.gather(1, openers)
        context = Context(None if mask is None else mask & (position == 0), mask, slots.fresh)
        outputs, after = self.global_stack(embedded.flatten(2), state.global_stack, context)
        return torch.cat((earlier, outputs.unflatten(2, (c.P, c.D_G)).flatten(1, 2)), 1), after

    def _run_local(self, hidden: Tensor, slots: Slots, opens: Tensor, state: Any) -> tuple[Tensor, Any]:
        """A patch is a packed document. While rows are in step, each new one is instead a row of its own."""
        P, (batch, length, width) = self.config.P, hidden.shape
        if slots.real is not None:
            return self.local_stack(hidden, state, Context(opens, slots.real, slots.fresh))  # type: ignore[no-any-return]
        outputs = []
        if slots.room:
            finished, state = self.local_stack(hidden[:, : slots.room], state, Context())
            outputs.append(finished)
        if (new := length - slots.room) > 0:
            size = min(P, new)
            count, filler = -(-new // size), -new % size
            rows, real = hidden[:, slots.room :] if slots.room else hidden, None
            if filler:
                rows, real = pad(rows, (0, 0, 0, filler)), pad(opens.new_ones(batch, new), (0, filler)).view(-1, size)
            rows, state = self.local_stack(rows.reshape(-1, size, width), None, Context(mask=real, fresh=True))
            rows, state = rows.reshape(batch, -1, width), select(state, slice(count - 1, None, count))
            outputs.append(rows[:, :new] if filler else rows)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1), state

    def _steps(self, state: MegabyteState, length: int) -> "_Steps | None":
        """For `Decoder`, if the rows stand at one place in their patches."""
        counts = state.slots.flatten().tolist()
        in_step = all(counts) and len({count % self.config.P for count in counts}) == 1
        fits = self.max_length is None or max(counts) + length - 1 <= self.max_length
        stock = has_steps(self.global_stack) and has_steps(self.local_stack)
        return _Steps(self, state, counts[0] % self.config.P, length) if in_step and fits and stock else None

    def zero_state(self, batch: int, device: torch.device | str | None = None) -> MegabyteState:
        c, device = self.config, torch.device(device or device_of(self))
        recent, patch, hidden = (
            torch.zeros(batch, *shape, device=device) for shape in ((c.P - 1, self.width), (c.P, c.D_G), (1, c.D_L))
        )
        stacks = self.global_stack.zero_state(batch, device), self.local_stack.zero_state(batch, device)
        return MegabyteState(torch.zeros(batch, 1, dtype=torch.int64, device=device), recent, patch, hidden, *stacks)

    def check_state(self, state: Any, batch: int) -> None:
        c = self.config
        if not isinstance(state, MegabyteState) or state.patch.shape[1:] != (c.P, c.D_G):
            raise ModelError("the state is not one that this model returned")
        if len(state.slots) != batch:
            raise ModelError(f"the state has {len(state.slots)} rows, but the input has {batch}")

    def init_weight(self, name: str, weight: Tensor) -> None:
        if weight.dim() == 1:
            weight.fill_(0.0 if name.endswith("bias") else 1.0)
        else:
            weight.normal_(0.0, self.config.initializer_range)

    def blocks(self) -> Sequence[nn.Module]:
        return [*self.global_stack.layers, *self.local_stack.layers]

    def block_strides(self) -> Sequence[int]:
        return [self.config.P] * len(self.global_stack.layers) + [1] * len(self.local_stack.layers)

    def flops_per_token(self, length: int) -> float:
        c = self.config
        joints = c.D_G * c.D_L * (2 if c.variant == "alibi" else 1) + c.D_L * c.V
        return (
            self.global_stack.flops_per_token(-(-length // c.P)) / c.P
            + self.local_stack.flops_per_token(c.P)
            + 6 * joints
        )


class _Steps:
    """From ids to logits, a slot at a time. The local stack's program for one patch serves them all."""

    def __init__(self, model: Megabyte, state: MegabyteState, offset: int, length: int) -> None:
        P = model.config.P
        self.model, self.offset, self.slots = model, offset, state.slots
        self.recent, self.patch = list(state.recent.unbind(1)), state.patch
        self.padding = model.get_input_embeddings()(state.slots.new_full((1,), model.config.pad_id))
        self.global_steps = Steps(model.global_stack, state.global_stack, -(-length // P))
        self.local_steps = Steps(model.local_stack, state.local_stack, P - offset, model.head)
        self.whole_patches = False

    def __call__(self, ids: Tensor) -> Tensor:
        m, c = self.model, self.model.config
        inputs = embed(m.get_input_embeddings(), m.vocab_size, m.width, ids[:, None], None)[:, 0]
        self.recent = [*self.recent, inputs][-c.P :]
        if self.offset == 0:
            self._open_patch()
        context = m.global_to_local(self.patch[:, self.offset, None].to(inputs.dtype))[:, 0]
        if c.variant == "alibi":
            own = m.embedding_to_local(inputs[:, None])[:, 0]
        else:
            own = (inputs if self.offset else self.padding)[:, c.D_G :]
        self.offset, self.slots = (self.offset + 1) % c.P, self.slots + 1
        return self.local_steps(context + own)

    def reorder(self, rows: Tensor) -> None:
        self.recent, self.patch = [x[rows] for x in self.recent], self.patch[rows]
        self.global_steps.reorder(rows)
        self.local_steps.reorder(rows)

    def _open_patch(self) -> None:
        m, c = self.model, self.model.config
        read = torch.stack(self.recent, 1)[..., : c.D_G]
        if c.variant == "paper":
            read = read + m.position_embedding(self.slots + torch.arange(c.P, device=read.device))
        self.patch = self.global_steps(read.flatten(1)).view(-1, c.P, c.D_G)
        if not (self.whole_patches and self.local_steps.rewind()):
            zero = m.local_stack.zero_state(len(read), read.device)
            self.local_steps, self.whole_patches = Steps(m.local_stack, zero, c.P, m.head), True
