"""A program written against commit 59cb7b4: its own model, and a recipe with every hook. It passes there too."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from longzoo import load_model
from longzoo.models.base import LanguageModel, head_output
from longzoo.models.loading import plan_model
from longzoo.utils.training import Batch, Loss, Recipe, TrainSettings, train

CALLED = set()
RELEASED = [[5.56029, 0.1, 18, 1, 2], [5.523651, 0.1, 36, 2, 6], [5.141801, 0.1, 54, 3, 12]]


@dataclass(frozen=True)
class PairConfig:
    vocab_size: int = 257
    width: int = 8


class Pair(LanguageModel):
    family, config_class, presets = "pair", PairConfig, {"pair-tiny": PairConfig()}

    def __init__(self, config):
        super().__init__(config)
        self.vocab_size = config.vocab_size
        self.embedding, self.mix = nn.Embedding(config.vocab_size, config.width), nn.Linear(config.width, config.width)
        self.init_weights()

    def forward(self, input_ids, state=None, *, targets=None, reset=None, mask=None, last_only=False):
        return head_output(self.mix(self.embedding(input_ids)), self.embedding.weight, state, targets)

    def init_weight(self, name, weight):
        weight.normal_(std=0.1)

    def blocks(self):
        return [self.mix]

    def flops_per_token(self, length):
        return 1


@dataclass(kw_only=True)
class Settings(TrainSettings):
    size: str = "pair-tiny"
    """A field of its own."""
    model: int = 0
    """And one whose name other scripts use."""


def passing_on(name):
    def hook(self, *args, **kwargs):
        CALLED.add(name)
        return getattr(Recipe, name)(self, *args, **kwargs)

    return hook


class Hooked(Recipe[Settings]):
    name, settings_class, aliases = "hooked", Settings, {"lr": "learning_rate"}
    presets = {"demo": {"global_batch_size": 2, "seq_length": 8, "lr_schedule": "constant"}}  # noqa: RUF012

    @classmethod
    def adjust(cls, settings, given):
        settings.learning_rate *= settings.global_batch_size
        return settings

    def plan_model(self):
        self.settings.tokenizer = self.settings.tokenizer or "bytes"
        return plan_model(self.settings.size)

    def load_data(self):
        super().load_data()
        self.settings.seq_length = min(9, len(self.train_data))

    def batch(self, step, rows):
        length = self.row_length + 1
        starts = [self.rng(step, row).integers(len(self.train_data) - length) for row in rows]
        ids = torch.from_numpy(np.stack([self.train_data.read(start, length)[0] for start in starts]))
        return Batch(ids[:, :-1], ids[:, 1:])

    def new_carry(self, rows):
        return torch.zeros(rows)

    def carry_in(self, step, rows, carry):
        return carry + 1

    def loss(self, model, batch, carry):
        loss = super().loss(model, batch, carry)
        return Loss(loss.sum, loss.count, carry, {"seen": carry.mean()})

    def after_update(self, step, engine, carry):
        self.memory["sum"] = self.memory.get("sum", torch.zeros(1)) + carry.sum()
        return {"sum": self.memory["sum"].item()}

    def milestone(self, step):
        return step == 1

    def evaluate(self, step, model):
        return {**super().evaluate(step, model), "eval_short": self.held_out(model, 2)["eval_loss"]}

    def finish(self, load):
        self.say(f"finished {load().family}")


PASSED_ON = ["fingerprints", "planned_steps", "available_steps", "optimizer", "learning_rate", "count"]
PASSED_ON += ["backward_passes", "backpropagate", "log"]
for hook in PASSED_ON:
    setattr(Hooked, hook, passing_on(hook))


def test_every_hook_is_heard_and_the_run_resumes(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("one two three four " * 200)
    for steps in (2, 3):
        flags = ["--data", tmp_path / "a.txt", "--output-dir", tmp_path / "run", "--lr", 0.05, "--max-steps", steps]
        train(Hooked, list(map(str, flags)))
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    logged = [[line[key] for key in ("loss", "lr", "tokens", "seen", "sum")] for line in lines if "loss" in line]
    assert logged == [pytest.approx(line, rel=1e-5) for line in RELEASED]
    assert [line["step"] for line in lines if "eval_short" in line] == [1, 2, 3]
    assert CALLED.issuperset(PASSED_ON) and "finished pair" in capsys.readouterr().out
    assert load_model(tmp_path / "run").config == PairConfig()
