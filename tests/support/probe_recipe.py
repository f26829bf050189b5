"""The main job with switches that make life hard for the loop. As a script it makes several runs in one process."""

import dataclasses
import json
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from longzoo.models.base import IGNORE
from longzoo.train.mamba_infinite import MambaInfinite, Settings
from longzoo.train.trainer import train
from longzoo.train.trainer.initial_state import InitialState
from longzoo.utils.flags import setting

TINY = ["--d-model", 16, "--n-layer", 2, "--d-state", 4, "--seq-length", 12, "--global-batch-size", 4]
TINY += ["--warmup-steps", 1, "--learning-rate", 0.01, "--eval-windows", 3, "--holdout", 0.03, "--threads", 1]


@dataclass(kw_only=True)
class ProbeSettings(Settings):
    ragged: bool = False
    """Rows have unequal numbers of targets, and in step 2 the later half of the rows has none."""
    poison: tuple[int, ...] = setting((), may_change=True)
    """In these steps the last row's state is NaN."""
    signal_at: tuple[int, ...] = setting((), may_change=True)
    """(step, rank, signal): that rank signals itself during that step."""
    stall_in_save: int = setting(0, may_change=True)
    """Wait to be killed once this step's checkpoint is written but not yet published."""


class Poisoning(InitialState):
    def carry_in(self, step, rows, carry):
        carry = super().carry_in(step, rows, carry)
        if step in self._settings.poison and self._settings.rows_per_step - 1 in rows:
            carry[0].ssm[-1] = torch.nan
        return carry


class Probe(MambaInfinite):
    settings_class = ProbeSettings

    def batch(self, step, rows):
        batch = super().batch(step, rows)
        if self.settings.signal_at[:2] == (step, self.ranks.rank):
            os.kill(os.getpid(), self.settings.signal_at[2])
        if self.settings.stall_in_save == step:
            replace = Path.replace
            draft = f".partial-step-{step:08d}"
            Path.replace = lambda path, to: time.sleep(300) if draft in path.name else replace(path, to)
        if not self.settings.ragged:
            return batch
        targets = batch.targets.clone()
        for index, row in enumerate(rows):
            targets[index, 0 if step == 2 and row >= self.settings.rows_per_step // 2 else 3 + 2 * row :] = IGNORE
        return dataclasses.replace(batch, targets=targets)

    def choose_parts(self):
        carry = Poisoning(self.plan.model, self.settings, self.ranks, self.device, self.memory)
        return super().choose_parts()._replace(carry=carry, reports=())


def write_corpus(folder):
    """A few dozen short documents."""
    file = folder / "corpus.jsonl"
    texts = (" ".join(f"{n * k % 17} times {k}" for k in range(3 + n % 7)) for n in range(150))
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return file


def run(*flags):
    train(Probe, [str(flag) for flag in (*TINY, *flags)])


def as_argument(*runs):
    return json.dumps([[str(flag) for flag in flags] for flags in runs])


if __name__ == "__main__":
    runs = json.loads(sys.argv[1])
    if len(runs) > 1:
        dist.init_process_group("gloo")
    for flags in runs:
        run(*flags)
    if len(runs) > 1:
        dist.destroy_process_group()
