"""Pre-train a Llama chunk by chunk, leaving a loadable model after each."""

import datetime
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch

from longzoo.eval.chunks.files import chunks_home, find_chunk_files, read_manifest
from longzoo.eval.chunks.snapshots import refuse_foreign_snapshots
from longzoo.models.plan import ModelPlan
from longzoo.train.papers.amber.chunks import open_chunks
from longzoo.train.papers.amber.parts import BySource, ChunkRows, RowSettings
from longzoo.train.papers.amber.timetable import Timetable
from longzoo.train.trainer import Carry, NextToken, Parts, Recipe, train
from longzoo.train.trainer.starting_model import plan_start, require_causal
from longzoo.utils.data import Corpus
from longzoo.utils.errors import UserError
from longzoo.utils.flags import require_between, setting
from longzoo.utils.ranks import Ranks
from longzoo.utils.tokenizer import choose_tokenizer


@dataclass(kw_only=True)
class Settings(RowSettings):
    """Pre-train a Llama on chunks train_{c}.jsonl or on any other data. With no flags: a small byte-level model."""

    vocab_size: int | None = setting(None, at_least=1)
    """The vocabulary of a new model, for token ids whose tokenizer is not at hand."""
    end_learning_rate: float | None = None
    """The final rate; another way to give --min-lr-ratio."""
    n_nodes: int = setting(1, at_least=1, may_change=True)
    """Machines."""
    n_devices_per_node: int = setting(1, at_least=1, may_change=True)
    """Ranks on each machine. They are started here if there is no launcher."""
    run_wandb: bool = setting(False, may_change=True)
    """Send metrics to Weights & Biases, by default to the project amber_<size>."""

    def check(self) -> None:
        require_between(self, 0, self.learning_rate if self.learning_rate >= 0 else math.inf, "end_learning_rate")
        super().check()


class Amber(Recipe[Settings]):
    name = "amber"
    settings_class = Settings
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "demo": dict(
            model="llama-1m", seq_length=256, global_batch_size=16, micro_batch_size=16, max_steps=400, seed=11111,
            learning_rate=3e-3, warmup_steps=40, min_lr_ratio=0.1, weight_decay=0.1, eval_every=0, eval_tokens=2**15,
            save_every=0,
        ),
        "paper": dict(
            model="amber-7b", data=("./data",), holdout=0.0, seq_length=2048, drop_remainder=True, keep_converted=False,
            n_devices_per_node=4, micro_batch_size=10, accumulation_steps=1, seed=11111, learning_rate=3e-4,
            warmup_steps=2000, min_lr_ratio=0.1, weight_decay=0.1, strategy="fsdp", activation_checkpointing=True,
            offload=True, eval_every=0, eval_tokens=2**24, save_every=250,
        ),
    }  # fmt: skip
    aliases: ClassVar[Mapping[str, str]] = {
        "per_device_batch_size": "micro_batch_size",
        "accumulate_grad_batches": "accumulation_steps",
        "workdir": "output_dir",
        "train_data_dir": "data",
        "lr_schedule_type": "lr_schedule",
        "warmup_grad_steps": "warmup_steps",
        "grad_norm_clip": "grad_clip",
        "accelerator": "device",
        "random_seed": "seed",
    }
    model_flags = ("model",)

    @classmethod
    def adjust(cls, s: Settings, given: Collection[str]) -> Settings:
        ranks = Ranks.detect()
        started = {"n_devices_per_node": ranks.local_size, "n_nodes": ranks.world_size // ranks.local_size}
        for field, count in started.items():
            if ranks.launched and field in given and getattr(s, field) != count:
                raise UserError(f"--{field} is {getattr(s, field)}, but the launcher started {count}; leave it out")
        if s.end_learning_rate is not None and s.learning_rate > 0:
            s = replace(s, min_lr_ratio=s.end_learning_rate / s.learning_rate)
        if s.run_wandb:
            size = Path(str(s.model)).name.removeprefix("amber-")
            s = replace(
                s,
                wandb=s.wandb or f"amber_{size}",
                run_name=s.run_name or f"pretraining_{size}_{datetime.date.today()}",
            )
        if (
            s.tokenizer is None
            and (files := find_chunk_files(s))
            and read_manifest(chunks_home(files)).get("tokenizer")
        ):
            s = replace(s, tokenizer=str(chunks_home(files) / "tokenizer"))
        return s

    @classmethod
    def fresh_defaults(cls, s: Settings) -> dict[str, Any]:
        defaults, files = super().fresh_defaults(s), find_chunk_files(s)
        if s.n_chunks or files:
            defaults["max_steps"] = None
        if s.preset == "paper" and not files:
            defaults["holdout"] = Settings.holdout  # only chunks come with held-out files
        if not s.dry_run:
            defaults["n_devices_per_node"] = min(
                s.n_devices_per_node, 1 if s.device == "cpu" else torch.cuda.device_count() or 1
            )
        elif s.data == cls.presets["paper"]["data"]:  # the published corpus
            defaults |= {"n_chunks": 360, "train_examples_per_chunk": 1_706_976}
        return defaults

    @classmethod
    def processes(cls, settings: Settings) -> tuple[int, int]:
        return settings.n_nodes, settings.n_devices_per_node

    def plan_model(self) -> ModelPlan:
        s = self.settings
        return plan_start(s, None, **({"vocab_size": s.vocab_size} if s.vocab_size else {}))

    def check_model(self) -> None:
        require_causal(self.plan.model, self.settings.seq_length)

    def load_data(self) -> None:
        """This counts the chunks' rows. Each chunk is opened when its turn comes."""
        s, model = self.settings, self.plan.model
        self.tokenizer = choose_tokenizer(s.tokenizer, model)
        refuse_foreign_snapshots(s.folder)
        if s.mask_documents and self.tokenizer.eos_id is None:
            raise UserError("--mask-documents finds documents by their end token; name a --tokenizer that has one")
        self.chunks = open_chunks(s, self.tokenizer, model.vocab_size, s.rows_per_step, self.ranks.local_rank == 0)
        self.say(f"Training on {self.chunks.description}")
        if not self.chunks.held_out:
            self.say("warning: nothing is held out, so there is no validation loss; give --valid-data")
        if not self.tokenizer.reads_text:
            self.say("warning: the models will be saved without a tokenizer; name one with --tokenizer")

    def fingerprints(self) -> dict[str, str]:
        """The later chunks are compared one by one, so that those which the run has not reached may still change."""
        held_out = " ".join(held.fingerprint for held in self.chunks.held_out.values())
        return {"first chunk": self.chunks.census[0].digest, "validation data": held_out}

    def typical_data(self) -> Corpus | None:
        return self.chunks.typical

    def planned_steps(self) -> int | None:
        s = self.settings
        if s.dry_run and not s.max_steps and s.n_chunks and s.train_examples_per_chunk:
            rows = [s.train_examples_per_chunk] * s.n_chunks
            return Timetable(rows, s.rows_per_step, s.drop_remainder).last_steps[-1]
        return s.max_steps

    def choose_parts(self) -> Parts:
        s, chunks, ranks = self.settings, self.chunks, self.ranks
        rows = ChunkRows(chunks, self.tokenizer.eos_id, s, ranks)
        return Parts(rows, NextToken(), Carry(), BySource(chunks.held_out, self.tokenizer, s, ranks))


def main(argv: Sequence[str] | None = None) -> None:
    train(Amber, argv)


if __name__ == "__main__":
    main()
