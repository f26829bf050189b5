"""Train RAMba to recall a planted key, to model text, or to solve RULER's tasks."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from longzoo.models.formats.checkpoint import list_checkpoints
from longzoo.models.plan import ModelPlan
from longzoo.train.papers.ramba.model_types import plan_type
from longzoo.train.papers.ramba.parts import Answers, MemoryReset, NeedleRows, PassedPieces
from longzoo.train.papers.ramba.rows import Collator
from longzoo.train.papers.ramba.settings import RambaSettings as Settings
from longzoo.train.trainer import Parts, Recipe, train
from longzoo.train.trainer.next_token import HeldOutLoss
from longzoo.train.trainer.starting_model import require_causal
from longzoo.utils.data import Corpus
from longzoo.utils.errors import UserError
from longzoo.utils.flags import flag


class RambaPasskey(Recipe[Settings]):
    name = "ramba_passkey"
    settings_class = Settings
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "demo": dict(
            seq_length=256, global_batch_size=32, micro_batch_size=32, max_steps=4000, learning_rate=3e-3,
            lr_schedule="wsd", warmup_ratio=0.005, min_lr_ratio=0.02, primer_steps=2500, primer_jitter=2, decoys=3,
            segment_size=1, needle_margin=0, needle_piece=128, answer_jitter=15, text_fraction=0.0,
            zero_first_piece=True, softmax_retrieval=True, eval_every=500, eval_tokens=2**15, save_every=500,
            log_steps=0, num_workers=0,
        ),
        "paper": dict(
            seq_length=16384, micro_batch_size=2, accumulation_steps=2, total_steps=192_000, learning_rate=5e-5,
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
    model_flags = ("model", "config_path", "checkpoint_path", "graft")

    @classmethod
    def adjust(cls, s: Settings, given: Collection[str]) -> Settings:
        if "total_steps" in given and "max_steps" in given:
            raise UserError("--total-steps counts rows and --max-steps updates; give one of the two")
        if "total_steps" in given and "max_tokens" in given:
            raise UserError("--total-steps counts rows and --max-tokens tokens; give one of the two")
        if "total_steps" in given and "max_flops" in given:
            raise UserError("--total-steps counts rows and --max-flops FLOPs; give one of the two")
        if "task_id" in given and "task" in given and s.task != "ruler":
            raise UserError(f"--task-id picks one of RULER's tasks, so it does not go with --task {s.task}")
        for name in ("primer_steps", "primer_jitter", "decoys"):
            if name in given and getattr(s, name) and (s.task != "passkey" or "task_id" in given):
                raise UserError(f"{flag(name)} is for --task passkey")
        if s.answer_weight != 1 and s.task == "lm" and "task_id" not in given:
            raise UserError("--answer-weight is for rows that have an answer, and those of --task lm have none")
        if s.model is not None and (s.config_path or s.checkpoint_path):
            raise UserError("--model stands for --config-path and --checkpoint-path; give it alone, or those")
        if s.graft is not None and (s.model or s.checkpoint_path):
            raise UserError(
                "--graft names the weights to start from; give the retrieval layers' sizes with --config-path"
            )
        if s.trainable == "hsa" and s.lora_rank is not None:
            raise UserError("--trainable hsa trains no adapters; use --trainable lora, or leave out --lora-rank")
        return dataclasses.replace(
            s,
            max_steps=None if "total_steps" in given else s.max_steps,
            warmup_ratio=None if "warmup_steps" in given else s.warmup_ratio,
            task="ruler" if "task_id" in given else s.task,
        )

    @classmethod
    def fresh_defaults(cls, s: Settings) -> dict[str, Any]:
        if s.preset != "paper" and not (s.model or s.checkpoint_path or s.graft):
            return {"tokenizer": "bytes"}
        return super().fresh_defaults(dataclasses.replace(s, model=s.model or s.graft))

    def plan_model(self) -> ModelPlan:
        return plan_type(self.settings)

    def check_model(self) -> None:
        s = self.settings
        require_causal(self.plan.model, s.seq_length)
        if s.continue_training and not s.dry_run and not list_checkpoints(s.folder):
            raise UserError(f"--continue-training: {s.folder} holds no checkpoint; drop the flag to start a run")

    def load_data(self) -> None:
        super().load_data()
        self.require_masks_honoured()

    def typical_data(self) -> Corpus | None:
        """A row with a needle begins with the tokenizer's start token, if it adds one."""
        return None if self.settings.task != "lm" and self.tokenizer.adds_bos else self.train_data

    def planned_steps(self) -> int | None:
        s = self.settings
        return s.max_steps or (s.total_steps and math.ceil(s.total_steps / s.rows_per_step))

    def choose_parts(self) -> Parts:
        s, model, ranks = self.settings, self.plan.model, self.ranks
        collator = Collator(s, self.tokenizer, self.train_data, self.valid_data)
        return Parts(
            rows=NeedleRows(collator, s),
            objective=MemoryReset(model),
            carry=PassedPieces(model, s, self.device),
            validation=Answers(
                collator, HeldOutLoss(self.valid_data, self.tokenizer, s, ranks, s.seq_length, False), ranks
            ),
        )

    def optimizer(self, parameters: Iterable[tuple[str, nn.Parameter]]) -> torch.optim.Optimizer:
        adamw, s = super().optimizer(parameters), self.settings
        if s.optim.startswith("adamw"):
            return adamw
        groups = [{key: group[key] for key in ("params", "weight_decay")} for group in adamw.param_groups]
        return (torch.optim.SGD if s.optim == "sgd" else torch.optim.Adafactor)(groups, lr=s.learning_rate)

    def warmup_length(self) -> int:
        s = self.settings
        return s.warmup_steps if s.warmup_ratio is None else math.ceil(s.warmup_ratio * self.total_steps)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        super().log(step, metrics)
        if self.settings.log_steps and step % self.settings.log_steps == 0:
            self.say(f"step {step}: " + ", ".join(f"{key} {metrics[key]:.4g}" for key in ("loss", "grad_norm", "lr")))


def main(argv: Sequence[str] | None = None) -> None:
    train(RambaPasskey, argv)


if __name__ == "__main__":
    main()
