"""MEGABYTE (Yu et al. 2023): a large global transformer over patches of P bytes, and a small local one inside each.

The work is laid out in *slots*. Slot i of a document reads byte i − 1 and predicts byte i, so slot 0 reads padding and
n ids make n + 1 slots. Slots kP…kP + P − 1 form patch k. When a patch opens, the global stack reads the P bytes before
it, and its output, cut in P, conditions the patch's slots. Attention is K × K over K patches and P × P inside each.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..base import IGNORE, LanguageModel, Output, check_inputs, head_output
from ..errors import ModelError
from ..folder import Shapes
from ..layers import Linear
from .config import PRESETS, MegabyteConfig, import_config, import_name
from .stacks import LocalStack, Stack, StackState


class MegabyteState(NamedTuple):
    slots: Tensor  # (batch, 1): how many the open document has
    recent: Tensor  # (batch, P − 1): what the last slots read
    patch: Tensor  # (batch, P, D_G): the global output for the open patch
    hidden: Tensor  # (batch, 1, D_L): the last slot's output
    global_stack: StackState | None
    local_stack: StackState | None


class Slots(NamedTuple):
    """One call's slots, each row's at its left. While all rows move in step, `real` and `of_token` are None."""

    ids: Tensor  # (batch, slots): what each reads
    position: Tensor  # (batch, slots): its number in its document
    real: Tensor | None  # (batch, slots)
    of_token: Tensor | None  # (batch, length + 1): how many slots have run before the first id, and after each


class Megabyte(LanguageModel):
    family = "megabyte"
    config_class = MegabyteConfig
    presets: ClassVar[Mapping[str, MegabyteConfig]] = PRESETS
    predicts_first = True
    config: MegabyteConfig

    def __init__(self, config: MegabyteConfig) -> None:
        super().__init__(config)
        c, alibi = config, config.variant == "alibi"
        self.vocab_size = c.V
        self.reserved_ids = [i for i in range(256, c.V) if i != c.eos_token_id]
        self.embedding = nn.Embedding(c.V, c.D_G)
        if alibi:
            self.embedding_to_local = Linear(c.D_G, c.D_L, bias=True)
        else:
            assert c.T_MAX is not None
            self.max_length = c.T_MAX // c.P * c.P - 1
            self.position_embedding = nn.Embedding(c.T_MAX, c.D_G)
            self.local_embedding = nn.Embedding(c.V, c.D_L)
        self.global_stack = Stack(c.P * c.D_G, c.g_nlayers, c.g_nheads, alibi)
        self.global_to_local = Linear(c.D_G, c.D_L, bias=True)
        self.local_stack = LocalStack(c.D_L, c.l_nlayers, c.l_nheads, alibi, c.P)
        self.head = Linear(c.D_L, c.V, bias=True)
        self.init_weights()

    def forward(
        self,
        input_ids: Tensor,
        state: MegabyteState | None = None,
        *,
        targets: Tensor | None = None,
        reset: Tensor | None = None,
        mask: Tensor | None = None,
        last_only: bool = False,
        with_first: bool = False,
    ) -> Output:
        """`with_first` puts the prediction of the first id in front, so logits and targets are one longer than ids.

        `model(x[:, :-1], targets=x, with_first=True)` thus trains on all of x. `reset` starts a new grid of patches.
        Where `mask` is False, the logits repeat those before and the target is ignored.
        """
        self._check(input_ids, state, targets, reset, mask, with_first)
        state = self._empty_state(input_ids) if state is None else state
        slots = self._lay_out(input_ids, state, reset, mask)
        hidden = state.hidden
        if slots.ids.shape[1]:
            outputs, state = self._run(slots, state)
            hidden = torch.cat((hidden, outputs), 1)
        if slots.of_token is None:
            hidden = hidden[:, -input_ids.shape[1] - 1 :]
        else:
            hidden = hidden.take_along_dim(slots.of_token[..., None], 1)
        state = state._replace(hidden=hidden[:, -1:].clone())
        if last_only and targets is None:
            hidden = state.hidden
        elif not with_first:
            hidden = hidden[:, 1:]
        if targets is not None and mask is not None:
            targets = targets.masked_fill(nn.functional.pad(~mask.bool(), (int(with_first), 0)), IGNORE)
        return head_output(hidden, self.head.weight, state, targets, self.head.bias)

    def _lay_out(self, ids: Tensor, state: MegabyteState, reset: Tensor | None, mask: Tensor | None) -> Slots:
        """Put a slot 0 before each document and drop the padding."""
        pad_id, fresh = self.config.pad_id, int(state.local_stack is None)
        if reset is None and mask is None and (state.local_stack is None or state.local_stack.in_step):
            ids = nn.functional.pad(ids.long(), (fresh, 0), value=pad_id)
            return Slots(ids, state.slots + torch.arange(ids.shape[1], device=ids.device), None, None)

        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        starts = torch.zeros_like(real) if reset is None else reset.bool() & real
        of_token = fresh + nn.functional.pad(real.long() + starts, (1, 0)).cumsum(1)
        place = torch.arange(int(of_token.max()), device=ids.device)
        # Column 0 takes what is not wanted, so column n is slot n − 1.
        blank = of_token.new_zeros(len(ids), len(place) + 1)
        slot_ids = (blank + pad_id).scatter(1, of_token[:, 1:] * real, ids.long())[:, 1:]
        opens = blank.scatter(1, (of_token[:, 1:] - 1) * starts, 1)[:, 1:]
        count = state.slots + place
        is_slot = place < of_token[:, -1:]
        return Slots(slot_ids, (count - (count * opens).cummax(1).values) * is_slot, is_slot, of_token)

    def _run(self, slots: Slots, state: MegabyteState) -> tuple[Tensor, MegabyteState]:
        """The local stack's output for each slot, (batch, slots, D_L)."""
        c, (ids, position, real, _) = self.config, slots
        if self.max_length is not None and (longest := int(position.max())) > self.max_length:
            raise ModelError(
                f"a sequence of {longest} ids is too long for the position table: with T_MAX = {c.T_MAX} the paper "
                f"variant reads at most {self.max_length}. The alibi variant has no limit"
            )
        offset = position % c.P
        opens = offset == 0 if real is None else (offset == 0) & real
        stream = torch.cat((state.recent, ids), 1)
        patches, global_state = self._run_global(stream, slots, opens, state)  # (batch, (1 + new patches) × P, D_G)
        patch_start = opens.cumsum(1) * c.P
        context = self.global_to_local(patches.take_along_dim((patch_start + offset)[..., None], 1))
        if c.variant == "alibi":
            local_in = context.to(patches.dtype) + self.embedding_to_local(self.embedding(ids))
        else:
            local_in = context + self.local_embedding(ids.masked_fill(opens, c.pad_id))
        outputs, local_state = self.local_stack(local_in, state.local_stack, opens if real is not None else None, real)

        within = torch.arange(c.P, device=ids.device)
        added = torch.full_like(state.slots, ids.shape[1]) if real is None else real.sum(1, keepdim=True)
        return outputs, state._replace(
            slots=torch.cat((state.slots, position + 1), 1).gather(1, added),
            recent=stream.gather(1, added + within[:-1]),
            patch=patches.take_along_dim((patch_start[:, -1:] + within)[..., None], 1),
            global_stack=global_state,
            local_stack=local_state,
        )

    def _run_global(
        self, stream: Tensor, slots: Slots, opens: Tensor, state: MegabyteState
    ) -> tuple[Tensor, StackState | None]:
        """Advance once for each patch that `opens`. The result begins with the patch that was already open."""
        c = self.config
        if slots.real is None:
            first = 0 if state.local_stack is None else -state.local_stack.tokens % c.P
            openers = torch.arange(opens.shape[1], device=opens.device)[first :: c.P].expand(len(opens), -1)
        else:
            openers = (~opens).byte().argsort(dim=1, stable=True)[:, : int(opens.sum(1).max())]
        if openers.shape[1] == 0:
            return state.patch, state.global_stack
        within = torch.arange(c.P, device=opens.device)
        position = slots.position.gather(1, openers)
        ids = stream.gather(1, (openers[..., None] + within).flatten(1)).unflatten(1, (-1, c.P))
        embedded = self.embedding(ids.masked_fill(position[..., None] == 0, c.pad_id))  # (batch, patches, P, D_G)
        if c.variant == "paper":
            embedded = embedded + self.position_embedding(position[..., None] // c.P * c.P + within)
        reset, mask = (None, None) if slots.real is None else (position == 0, opens.gather(1, openers))
        outputs, global_state = self.global_stack(embedded.flatten(2), state.global_stack, reset, mask)
        return torch.cat((state.patch, outputs.unflatten(2, (c.P, c.D_G)).flatten(1, 2)), 1), global_state

    def _empty_state(self, input_ids: Tensor) -> MegabyteState:
        c, batch = self.config, len(input_ids)
        slots = input_ids.new_zeros(batch, 1, dtype=torch.int64)
        patch, hidden = self.head.bias.new_zeros(batch, c.P, c.D_G), self.head.bias.new_zeros(batch, 1, c.D_L)
        return MegabyteState(slots, slots.new_full((batch, c.P - 1), c.pad_id), patch, hidden, None, None)

    def _check(
        self,
        input_ids: Tensor,
        state: MegabyteState | None,
        targets: Tensor | None,
        reset: Tensor | None,
        mask: Tensor | None,
        with_first: bool,
    ) -> None:
        check_inputs(input_ids, self.vocab_size, targets=None if with_first else targets, reset=reset, mask=mask)
        batch, length = input_ids.shape
        if with_first and targets is not None and targets.shape != (batch, length + 1):
            raise ModelError(f"with_first needs targets of shape {(batch, length + 1)}, not {tuple(targets.shape)}")
        if state is None:
            return
        if not isinstance(state, MegabyteState) or state.patch.shape[1:] != (self.config.P, self.config.D_G):
            raise ModelError("the state is not one that this model returned")
        if len(state.slots) != batch:
            raise ModelError(f"the state has {len(state.slots)} rows, but input_ids has {batch}")

    def init_weight(self, name: str, weight: Tensor) -> None:
        if weight.dim() == 1:
            weight.fill_(0.0 if name.endswith("bias") else 1.0)
        else:
            weight.normal_(0.0, self.config.initializer_range)

    def blocks(self) -> Sequence[nn.Module]:
        return [*self.global_stack.layers, *self.local_stack.layers]

    def flops_per_token(self, length: int) -> float:
        c = self.config
        joints = c.D_G * c.D_L * (2 if c.variant == "alibi" else 1) + c.D_L * c.V
        return 6.0 * (self.global_stack.products(length / c.P) / c.P + self.local_stack.products(c.P) + joints)

    @classmethod
    def recognises(cls, raw: Mapping[str, Any], shapes: Shapes) -> bool:
        return raw.get("model_type") == "megabyte" or {"D_G", "D_L"} <= raw.keys()

    @classmethod
    def import_config(cls, raw: Mapping[str, Any], shapes: Shapes) -> MegabyteConfig:
        return import_config(raw, shapes)

    def export_config(self) -> dict[str, Any]:
        return {"model_type": "megabyte", **super().export_config()}

    def import_name(self, key: str) -> str:
        return import_name(key)
