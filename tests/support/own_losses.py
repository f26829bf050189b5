"""Scripts with a loss of their own, each written as one method. As a script it makes several runs in one process."""

import json
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F

from longzoo.train.lm import LanguageModelling
from longzoo.train.trainer import Batch, Loss, train


class Smoothed(LanguageModelling):
    name = "smoothed"

    def loss(self, model, batch, carry):
        output = model(batch.input_ids, carry, reset=batch.reset)
        nats = F.cross_entropy(output.logits.mT, batch.targets, label_smoothing=0.1, reduction="sum")
        return Loss(nats, (batch.targets != -100).sum(), output.state)


class Elaborate(LanguageModelling):
    """It reads weights by token from the batch, penalises hidden states, and counts the weights, not the targets."""

    name = "elaborate"

    def batch(self, step, rows):
        batch = super().batch(step, rows)
        weights = (batch.targets % 3).float() * torch.linspace(1, 2, batch.targets.shape[1])
        return Batch(batch.input_ids, batch.targets, batch.reset, {"weights": weights, "row": torch.tensor(rows)})

    def loss(self, model, batch, carry):
        output = model(batch.input_ids, carry, reset=batch.reset, output_hidden_states=True)
        nats = F.cross_entropy(output.logits.mT, batch.targets, reduction="none") * batch.extra["weights"]
        size = output.hidden_states[1].square().sum(-1) * (1 + batch.extra["row"][:, None])
        metrics = {"size": (size.sum(), size.numel())}
        return Loss(nats.sum() + size.sum(), batch.extra["weights"].sum(), output.state, metrics)


SCRIPTS = {script.name: script for script in (Smoothed, Elaborate)}

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name, *flags in json.loads(sys.argv[1]):
        train(SCRIPTS.get(name, LanguageModelling), flags)
    dist.destroy_process_group()
