"""The two training runs of `longzoo distill`: aligning the new mixers, and distilling the whole student."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import nn

from ...models.base import IGNORE, LanguageModel
from ...models.conversion import ATTENTION, ConvertedPlan, mixer_of_weight
from ...models.hybrid import NONE
from ...models.loading import plan_model
from ...models.plan import ModelPlan
from ...utils.errors import UserError
from ...utils.flags import COMMON, flag, setting
from ..config.batch import BATCH_FLAGS
from ..lm import TextModelling, TextSettings
from ..trainer import Batch, Loss, Objective, Parts, Validation
from ..trainer.lanes import Lanes
from ..trainer.optimizers import make_optimizer
from ..trainer.starting_model import plan_start
from .choice import kept_layers
from .report import Comparison

ALIGNED = "align"  # the first stage's folder, inside the second's
WINDOW_RATE_SHARE = 0.2
STAGES = "Stages"
UPDATES, MOST_ROWS = 1000, 32  # by default a batch grows with the budget once a stage has this many updates


@dataclass(kw_only=True)
class Settings(TextSettings):
    """Replace a trained model's attention, and teach the result to imitate the original:
    longzoo distill --model HuggingFaceTB/SmolLM2-135M --set layers=window+gated_delta --data books --max-tokens 5e5
    """

    align_share: float = setting(0.6, STAGES, at_least=0, below=1)
    """The share of --max-tokens that goes to aligning each new mixer with the one that it replaces."""
    align_rate: float = setting(3e-3, STAGES, above=0)
    """The peak rate of that stage. --learning-rate is that of the distillation. Windows get a fifth of each."""
    keep_attention: float = setting(0.0, COMMON, at_least=0, below=1)
    """The share of the converted layers that get their own mixer back: those that lower the KL most."""
    choice_tokens: int = setting(2048, STAGES, at_least=1)
    """The training tokens on which each layer is tried for that."""
    kept_rate_share: float = setting(0.0, STAGES, at_least=0, at_most=1)
    """In distillation, the rate of the weights that were kept, as a share of the new mixers'. 0 freezes them."""
    report_length: int = setting(4096, STAGES, at_least=1, at_most=2**24, may_change=True)
    """The report gives the state's size and the speed of decoding after this many tokens."""
    recall_trials: int = setting(8, STAGES, at_least=0, at_most=2**16, may_change=True)
    """The passkeys that each model is asked for in the report."""

    def check(self) -> None:
        super().check()
        for name in ("from_scratch", "branch_from", "max_flops"):
            if getattr(self, name):
                raise UserError(
                    f"distill does not take {flag(name)}; for one stage of your own, use train lm --teacher"
                )
        if self.keep_attention and (self.initial_state != "zero" or self.bptt_windows > 1):
            raise UserError(
                "with --keep-attention the state grows, so --initial-state and --bptt-windows cannot be used"
            )


class Stage(TextModelling[Settings]):
    settings_class = Settings
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "demo": dict(
            seq_length=1024, global_batch_size=1, learning_rate=5e-4, warmup_steps=50, lr_schedule="linear",
            eval_every=0, eval_tokens=8192, save_every=250, keep_checkpoints=1,
        ),
    }  # fmt: skip

    def fitted_defaults(self, given: Collection[str]) -> dict[str, Any]:
        s = self.settings
        rows = min(MOST_ROWS, (s.max_tokens or 0) // (UPDATES * s.row_length))
        return {} if {*given} & {*BATCH_FLAGS} or rows <= s.rows_per_step else {"global_batch_size": rows}

    def lanes(self) -> Lanes:
        """A small budget would otherwise be spent on the start of the first document, and learn its words."""
        if (s := self.settings).initial_state != "zero":
            return super().lanes()
        return Lanes(self.train_data, s, self.ranks, epochs=s.epochs, resets=s.document_resets, shuffle=True)

    def optimizer(self, parameters: Iterable[tuple[str, nn.Parameter]]) -> torch.optim.Optimizer:
        return make_optimizer(self.settings, self.plan.model, parameters, self.rate_share)

    def rate_share(self, name: str) -> float:
        """Of the stage's rate. A window has taken over trained weights, and needs smaller steps than a new mixer."""
        is_window = ".lora_" not in name and mixer_of_weight(name, self.plan.model) in ATTENTION
        return WINDOW_RATE_SHARE if is_window else 1.0

    def convert(self, **changes: Any) -> ConvertedPlan:
        """The student, straight from the teacher. `changes` go after those of --set."""
        s = self.settings
        words = (f"{key}={value!r}" for key, value in changes.items())
        plan = plan_start(dataclasses.replace(s, set=(*s.set, *words), stored_config=None, dry_run=False))
        if not isinstance(plan, ConvertedPlan) or not plan.replaced:
            raise UserError(
                "distill needs a trained --model and other layers than it has, as in --set layers=window+gated_delta"
            )
        return plan

    @cached_property
    def conversion(self) -> ConvertedPlan:
        """With every layer as --set has it."""
        return self.convert()

    @cached_property
    def entries(self) -> tuple[list[str], list[str]]:
        """Each block's entry of `layers`, in the teacher and as --set has it."""
        old, new = self.conversion.old.specs(), self.conversion.new.specs()
        return ["+".join(spec.mixers) or NONE for spec in old], ["+".join(spec.mixers) or NONE for spec in new]

    @property
    def aligns(self) -> bool:
        """Whether some new mixer takes the place of an old one."""
        pairs = zip(self.conversion.old.specs(), self.conversion.new.specs(), strict=True)
        differing = (({*old.mixers}, {*new.mixers}) for old, new in pairs)
        return self.settings.align_share > 0 and any(old - new and new - old for old, new in differing)


class Alignment(Objective):
    """The model's blocks report the loss themselves, and its logits are the teacher's, so they are not computed."""

    def loss(self, model: nn.Module, batch: Batch, carry: Any) -> Loss:
        output = model(batch.input_ids, carry, reset=batch.reset, last_only=True)
        shown = output.reports.losses["alignment"].detach()  # the trainer adds the same sum, with its gradient
        return Loss(shown, (batch.targets != IGNORE).sum(), output.state)


class _NoValidation(Validation):
    def evaluate(self, step: int, model: LanguageModel) -> Mapping[str, float]:
        return {}


class Aligning(Stage):
    """The teacher runs as it is, and beside each of its mixers the new ones learn to give the same output."""

    name = "distill-align"
    # The layers' errors differ in size by orders of magnitude, and clipping would let the largest slow down the rest.
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {"demo": {**Stage.presets["demo"], "grad_clip": 0.0}}

    def plan_model(self) -> ModelPlan:
        plan = self.convert(imitate=self.entries[0])
        for name, parameter in plan.model.named_parameters():
            parameter.requires_grad_(name in plan.replaced)
        return plan

    def choose_parts(self) -> Parts:
        return Parts(self.lanes(), Alignment(), self.initial_state(), _NoValidation())


class Distilling(Stage):
    """The student learns the teacher's next-token distributions."""

    name = "distill"

    @cached_property
    def untrained(self) -> ConvertedPlan:
        """The student before any training, with the layers that were chosen to stay."""
        s, (old, new) = self.settings, self.entries
        kept = kept_layers(s.folder, s.keep_attention) if s.keep_attention and not s.dry_run else ()
        return self.convert(layers=[old[index] if index in kept else entry for index, entry in enumerate(new)])

    def plan_model(self) -> ModelPlan:
        s = self.settings
        if self.aligns and not s.dry_run:
            plan = plan_model(s.folder / ALIGNED, layers=self.untrained.new.layers, imitate=())
        else:
            plan = self.convert(layers=self.untrained.new.layers)
        if not s.kept_rate_share and s.lora_rank is None:
            for name, parameter in plan.model.named_parameters():
                parameter.requires_grad_(name in self.untrained.replaced)
        return plan

    def rate_share(self, name: str) -> float:
        is_kept = name not in self.untrained.replaced and ".lora_" not in name
        return self.settings.kept_rate_share if is_kept else super().rate_share(name)

    def choose_parts(self) -> Parts:
        assert self.teacher is not None
        report = Comparison(self.teacher, self.untrained, self.valid_data, self.tokenizer, self.settings)
        return super().choose_parts()._replace(reports=[report])
