"""Pre-train a Llama chunk by chunk, leaving a loadable model after each."""

import datetime
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from longzoo.models.base import IGNORE, LanguageModel
from longzoo.models.llama import Llama
from longzoo.models.loading import ModelPlan
from longzoo.utils.chunked.data import ChunkSettings, open_chunks
from longzoo.utils.chunked.held_out import score_sources
from longzoo.utils.chunked.snapshots import refuse_foreign_snapshots, save_snapshot
from longzoo.utils.chunked.starting_model import plan_llama
from longzoo.utils.chunked.timetable import Timetable
from longzoo.utils.data.chunk_files import find_chunk_files
from longzoo.utils.errors import UserError
from longzoo.utils.shuffle import shuffled
from longzoo.utils.tokenizer import choose_tokenizer
from longzoo.utils.training import Batch, Engine, Loss, Recipe, TrainSettings, train
from longzoo.utils.training.checkpoints import list_checkpoints
from longzoo.utils.training.ranks import Ranks
from longzoo.utils.training.validation import score_metrics


@dataclass(kw_only=True)
class Settings(TrainSettings, ChunkSettings):
    """Pre-train a Llama on chunks train_{c}.jsonl or on any other data. With no flags: a small byte-level model."""

    model: str = "llama-1m"
    """A preset such as amber-7b, a config.json, or a folder or hub id to go on training from."""
    from_scratch: bool = False
    """Take only the config and tokenizer of --model."""
    vocab_size: int | None = None
    """The vocabulary of a new model, for token ids whose tokenizer is not at hand."""
    end_learning_rate: float | None = None
    """The final rate; another way to give --min-lr-ratio."""
    drop_remainder: bool = False
    """Leave out a chunk's last rows if they do not fill an update, as the original does."""
    mask_documents: bool = False
    """Packed documents do not attend to each other."""
    n_nodes: int = 1
    """Machines."""
    n_devices_per_node: int = 1
    """Ranks on each machine. They are started here if there is no launcher."""
    run_wandb: bool = False
    """Send metrics to Weights & Biases, by default to the project amber_<size>."""

    # The model is compared by its config and the chunks by their rows, so both may move and chunks may be added.
    free = TrainSettings.free | {"model", "n_chunks", "keep_converted", "n_nodes", "n_devices_per_node", "run_wandb"}

    def check(self) -> None:
        self.require_between(0, self.learning_rate if self.learning_rate >= 0 else math.inf, "end_learning_rate")
        super().check()
        self.require_positive("vocab_size", "n_chunks", "train_examples_per_chunk", "n_nodes", "n_devices_per_node")


class Amber(Recipe[Settings]):
    name = "amber"
    settings_class = Settings
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "demo": dict(
            seq_length=256, global_batch_size=16, micro_batch_size=16, max_steps=400, seed=11111, learning_rate=3e-3,
            warmup_steps=40, min_lr_ratio=0.1, weight_decay=0.1, eval_every=0, eval_tokens=2**15, save_every=0,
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
        if s.end_learning_rate is not None and s.learning_rate > 0:
            s.min_lr_ratio = s.end_learning_rate / s.learning_rate
        if s.run_wandb:
            size = Path(s.model).name.removeprefix("amber-")
            s.wandb = s.wandb or f"amber_{size}"
            s.run_name = s.run_name or f"pretraining_{size}_{datetime.date.today()}"
        if "max_steps" not in given and (s.n_chunks or find_chunk_files(s)):
            s.max_steps = None
        if s.dry_run and s.preset == "paper" and "data" not in given:  # the published corpus
            s.n_chunks, s.train_examples_per_chunk = s.n_chunks or 360, s.train_examples_per_chunk or 1_706_976
        if s.preset == "paper" and "holdout" not in given and not find_chunk_files(s):
            s.holdout = TrainSettings.holdout  # only chunks come with held-out files
        if "n_devices_per_node" not in given and not s.dry_run:
            s.n_devices_per_node = min(s.n_devices_per_node, 1 if s.device == "cpu" else torch.cuda.device_count() or 1)
        ranks = Ranks.detect()
        started = {"n_devices_per_node": ranks.local_size, "n_nodes": ranks.world_size // ranks.local_size}
        for field, count in started.items():
            if ranks.launched and field in given and getattr(s, field) != count:
                raise UserError(f"--{field} is {getattr(s, field)}, but the launcher started {count}; leave it out")
        return s

    @classmethod
    def processes(cls, settings: Settings) -> tuple[int, int]:
        return settings.n_nodes, settings.n_devices_per_node

    def plan_model(self) -> ModelPlan:
        s = self.settings
        return plan_llama(s.model, s, weights=not (s.from_scratch or s.dry_run), vocab_size=s.vocab_size)

    def load_data(self) -> None:
        s, model = self.settings, self.plan.model
        refuse_foreign_snapshots(s.folder)
        self.tokenizer = choose_tokenizer(s.tokenizer, model)
        if s.mask_documents and self.tokenizer.eos_id is None:
            raise UserError("--mask-documents finds documents by their end token; name a --tokenizer that has one")
        self.chunks = open_chunks(s, self.tokenizer, model.vocab_size, s.rows_per_step, self.ranks.local_rank == 0)
        self.timetable = Timetable(self.chunks.rows, s.rows_per_step, s.drop_remainder)
        saved = max((int(path.name.removeprefix("step-")) for path in list_checkpoints(s.folder)), default=0)
        self.chunks.check_unchanged(s.folder, self.timetable.chunks_begun(saved))
        if saved < min(self.available_steps(), s.max_steps or math.inf):  # converted before any rank waits for another
            self.chunks.read(self.timetable.place(saved + 1)[0], 0)
        self.say(f"Training on {self.chunks.description}")
        self.say(f"The first chunk ends, and ckpt_0 is saved, after update {self.timetable.last_steps[0]:,}")
        if self.timetable.dropped:
            self.say(f"warning: rows left out at the ends of chunks (--drop-remainder): {self.timetable.dropped:,}")
        if not self.chunks.held_out:
            self.say("warning: nothing is held out, so there is no validation loss; give --valid-data")
        if not self.tokenizer.reads_text:
            self.say("warning: the models will be saved without a tokenizer; name one with --tokenizer")

    def fingerprints(self) -> dict[str, str]:
        return {"validation data": " ".join(held.fingerprint for held in self.chunks.held_out.values())}

    def planned_steps(self) -> int | None:
        s = self.settings
        if s.dry_run and not s.max_steps and s.n_chunks and s.train_examples_per_chunk:
            return Timetable([s.train_examples_per_chunk] * s.n_chunks, s.rows_per_step, s.drop_remainder).last_steps[
                -1
            ]
        return s.max_steps

    def available_steps(self) -> int:
        return self.timetable.last_steps[-1]

    def batch(self, step: int, rows: range) -> Batch:
        chunk, positions = self.timetable.place(step)
        order = shuffled(
            positions[rows.start : rows.stop], self.chunks.rows[chunk], int(self.rng(chunk).integers(2**62))
        )
        self.chunks.read(chunk, 0)  # a rank with only filler must meet a chunk's faults too
        ids = np.zeros((len(rows), self.settings.seq_length + 1), np.int64)
        for at, row in enumerate(order):
            ids[at] = self.chunks.read(chunk, row)
        inputs, targets = torch.tensor(ids[:, :-1]), torch.tensor(ids[:, 1:])
        targets[len(order) :] = IGNORE  # filler in a chunk's last update
        if not self.settings.mask_documents:
            return Batch(inputs, targets)
        follows_an_end = np.pad(ids[:, :-2] == self.tokenizer.eos_id, ((0, 0), (1, 0)))
        return Batch(inputs, targets, torch.from_numpy(follows_an_end))

    def backpropagate(self, engine: Engine, batch: Batch, carry: Any, scale: float) -> Loss:
        assert isinstance(engine.module, Llama)
        engine.module.caches_in_training = False
        return super().backpropagate(engine, batch, carry, scale)

    def after_update(self, step: int, engine: Engine, carry: Any) -> Mapping[str, float]:
        s, (chunk, _) = self.settings, self.timetable.place(step)
        tokens = self.timetable.rows_after(step) * s.seq_length
        self.ranks.on_main(lambda: self.chunks.record(s.folder))
        if not self.milestone(step):
            return {"chunk": chunk, "tokens": tokens}
        save_snapshot(engine, s.folder, chunk, step, tokens)
        return {"chunk": chunk, "tokens": tokens, "dropped_rows": self.chunks.rows[chunk] - self.timetable.used[chunk]}

    def milestone(self, step: int) -> bool:
        return step in self.timetable.last_steps

    def evaluate(self, step: int, model: LanguageModel) -> Mapping[str, float]:
        s = self.settings
        if not self.chunks.held_out:
            return {}
        score, by_source = score_sources(
            model, self.chunks.held_out, self.tokenizer, self.ranks, length=s.seq_length, most_tokens=s.eval_tokens,
            batch_size=s.eval_batch_size or s.rows_per_pass, mask_documents=s.mask_documents,
        )  # fmt: skip
        return score_metrics(score) | {f"eval_loss/{name}": own.loss for name, own in by_source.items()}


def main(argv: Sequence[str] | None = None) -> None:
    train(Amber, argv)


if __name__ == "__main__":
    main()
