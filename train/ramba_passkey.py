"""Train RAMba to recall a planted key, to model text, or to solve RULER's tasks."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from longzoo.models.base import LanguageModel
from longzoo.models.llama import Llama
from longzoo.models.loading import ModelPlan
from longzoo.models.ramba import HybridModel
from longzoo.utils.errors import UserError
from longzoo.utils.needles.rows import Collator, Prefetcher
from longzoo.utils.needles.settings import RambaSettings as Settings
from longzoo.utils.needles.starting_model import plan_starting_model
from longzoo.utils.training import Batch, Engine, Loss, Recipe, train
from longzoo.utils.training.checkpoints import list_checkpoints
from longzoo.utils.training.recipe import scheduled_rate


class RambaPasskey(Recipe[Settings]):
    name = "ramba_passkey"
    settings_class = Settings
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "demo": dict(
            seq_length=256, global_batch_size=32, micro_batch_size=32, max_steps=5000, primer_steps=4000,
            learning_rate=3e-3, lr_schedule="linear", warmup_ratio=0.004, min_lr_ratio=0.02,
            segment_size=1, needle_margin=0, needle_piece=128, answer_jitter=15, text_fraction=0.0,
            eval_every=500, eval_tokens=2**15, save_every=500, log_steps=0, num_workers=0,
        ),
        "paper": dict(
            seq_length=16384, micro_batch_size=4, accumulation_steps=1, total_steps=192_000, learning_rate=5e-5,
            min_lr_ratio=0.2, weight_decay=0.001, eval_batch_size=1, keep_checkpoints=1,
        ),
    }  # fmt: skip
    aliases: ClassVar[Mapping[str, str]] = {
        "vocab_dir": "tokenizer",
        "train_path": "data",
        "valid_path": "valid_data",
        "min_lr_rate": "min_lr_ratio",
        "adam_beta1": "beta1",
        "adam_beta2": "beta2",
        "segment_len": "seq_length",
        "batch_size": "micro_batch_size",
        "gradient_accumulation_steps": "accumulation_steps",
        "eval_steps": "eval_every",
        "save_steps": "save_every",
    }
    model_flags = ("config_path", "checkpoint_path")

    @classmethod
    def adjust(cls, s: Settings, given: Collection[str]) -> Settings:
        if "total_steps" in given and "max_steps" in given:
            raise UserError("--total-steps counts rows and --max-steps updates; give one of the two")
        if "task_id" in given and "task" in given and s.task != "ruler":
            raise UserError(f"--task-id picks one of RULER's tasks, so it does not go with --task {s.task}")
        if "primer_steps" in given and s.primer_steps and (s.task != "passkey" or "task_id" in given):
            raise UserError("--primer-steps is for --task passkey")
        return dataclasses.replace(
            s,
            max_steps=None if "total_steps" in given else s.max_steps,
            warmup_ratio=None if "warmup_steps" in given else s.warmup_ratio,
            task="ruler" if "task_id" in given else s.task,
            tokenizer=s.tokenizer or ("bytes" if s.preset == "demo" and not s.checkpoint_path else None),
        )

    def plan_model(self) -> ModelPlan:
        return plan_starting_model(self.settings)

    def load_data(self) -> None:
        s = self.settings
        if s.continue_training and not list_checkpoints(s.folder):
            raise UserError(f"--continue-training: {s.folder} holds no checkpoint; drop the flag to start a run")
        super().load_data()
        self.collator = Collator(s, self.tokenizer, self.train_data, self.valid_data)
        self.prefetcher = Prefetcher(self.collator.batch, s.num_workers)

    def planned_steps(self) -> int | None:
        s = self.settings
        return s.max_steps or (s.total_steps and math.ceil(s.total_steps / s.rows_per_step))

    def optimizer(self, parameters: Iterable[tuple[str, nn.Parameter]]) -> torch.optim.Optimizer:
        adamw, s = super().optimizer(parameters), self.settings
        if s.optim.startswith("adamw"):
            return adamw
        groups = [{key: group[key] for key in ("params", "weight_decay")} for group in adamw.param_groups]
        return (torch.optim.SGD if s.optim == "sgd" else torch.optim.Adafactor)(groups, lr=s.learning_rate)

    def learning_rate(self, step: int) -> float:
        s = self.settings
        warmup = s.warmup_steps if s.warmup_ratio is None else math.ceil(s.warmup_ratio * self.total_steps)
        return scheduled_rate(step, self.total_steps, s.learning_rate, warmup, s.lr_schedule, s.min_lr_ratio)

    def batch(self, step: int, rows: range) -> Batch:
        s = self.settings
        primes = s.task == "passkey" and step <= s.primer_steps < self.total_steps
        return self.collator.primer(step, rows) if primes else self.prefetcher(step, rows)

    def new_carry(self, rows: int) -> Any:
        model = self.plan.model
        if isinstance(model, HybridModel) and model.config.segment_size > 0 and self.settings.pass_init_state:
            return model.zero_pieces(rows, self.settings.seq_length, self.device)
        return None

    def carry_in(self, step: int, rows: range, carry: Any) -> Any:
        every = self.settings.reset_state_samples
        return self.new_carry(len(rows)) if every > 0 and (step - 1) % every == 0 else carry

    def backpropagate(self, engine: Engine, batch: Batch, carry: Any, scale: float) -> Loss:
        if isinstance(engine.module, Llama):
            engine.module.caches_in_training = False
        return super().backpropagate(engine, batch, carry, scale)

    def loss(self, model: nn.Module, batch: Batch, carry: Any) -> Loss:
        plan, ids, targets, seeds = self.plan.model, batch.input_ids, batch.targets, batch.extra["seeds"]
        if not isinstance(plan, HybridModel):
            return super().loss(model, batch, carry)
        if "segment_size" in batch.extra and plan.config.segment_size > 0:  # primer rows have pieces of their own
            output = model(ids, targets=targets, segment_size=int(batch.extra["segment_size"][0]), noise_seeds=seeds)
            return Loss(output.loss_sum, output.count, carry)
        output = model(ids, carry, targets=targets, noise_seeds=seeds)
        return Loss(output.loss_sum, output.count, None if carry is None else output.state)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        super().log(step, metrics)
        if self.settings.log_steps and step % self.settings.log_steps == 0:
            self.say(f"step {step}: " + ", ".join(f"{key} {metrics[key]:.4g}" for key in ("loss", "grad_norm", "lr")))

    def evaluate(self, step: int, model: LanguageModel) -> Mapping[str, float]:
        answers = self.collator.validate(model, self.ranks)
        if answers and self.settings.text_fraction == 0:  # it never learned text, so its loss there says nothing
            return {**answers, "eval_loss": answers["eval_answer_loss"]}
        return {**answers, **super().evaluate(step, model)}


def main(argv: Sequence[str] | None = None) -> None:
    train(RambaPasskey, argv)


if __name__ == "__main__":
    main()
