"""On each of several ranks: every mixer on split rows against whole rows. Prints a line of errors for each case."""

import json
import runpy

import torch
import torch.distributed as dist
from launch import ROOT
from zoo import tiny

from longzoo.models.base import IGNORE, Output
from longzoo.models.layers import segments
from longzoo.models.layers.split import Split
from longzoo.models.state import detach, map_tensors, tensors
from longzoo.utils.bptt import backward_through_time
from longzoo.utils.ranks import Ranks

CPU = torch.device("cpu")
OPTIONS = {
    "mamba": {"d_state": 5},
    "mamba2": {"d_state": 4, "head_dim": 8, "groups": 2},
    "mamba3": {"d_state": 8, "head_dim": 8, "groups": 2, "dt_min": 0.001, "dt_max": 0.01},
    "gated_delta": {"key_dim": 8, "value_dim": 4, "value_heads": 8, "max_beta": 2},
    "attention": {"head_dim": 8, "kv_heads": 2},
    "window": {"size": 20, "head_dim": 8, "kv_heads": 2},
    "leaky": {},
}
MODELS = [*OPTIONS, "llama", "qwen3.5", "granite", "bamba"]
# Fewer tokens than ranks, segments shorter than a convolution, shorter than the window, and longer than a chunk.
LENGTHS = (2, 5, 47, 110)


def build(name):
    model = tiny("hybrid", layers=[name], n_layer=2, mixers={name: OPTIONS[name]}) if name in OPTIONS else tiny(name)
    for key, weight in model.named_parameters():
        if key.endswith("A_log"):  # fast decay would hide every fault
            weight.data.uniform_(-3, -1)
    return model.train()


def rows(length, ranks):
    """Documents start just before a cut, on it, just after it, nowhere, and at the start and the end."""
    ids, targets = torch.randint(256, (2, 6, length), generator=torch.Generator().manual_seed(length))
    reset, cut = torch.zeros_like(ids, dtype=torch.bool), length * (ranks - 1) // ranks
    for row, place in enumerate((cut - 1, cut, cut + 1, None, 0, -1)):
        if place is not None:
            reset[row, min(place, length - 1)] = True
    return ids, targets.masked_fill(targets % 5 == 0, IGNORE), reset


def segment(model, group, *rows):
    """This rank's part of the rows, after telling the model where that lies."""
    split = model.split = group and Split(group, rows[0].shape[1])
    ids, targets, reset = map_tensors(split.own, rows) if split else rows
    return ids, torch.full_like(targets, IGNORE) if split and split.spare else targets, reset


def results(model, group, ids, targets, reset, window):
    """The loss, the last state and every gradient, for an objective that also depends on that state."""
    model.split = None
    start = detach(model(ids.roll(1, 0).repeat(1, 7)[:, :7]).state)
    start = map_tensors(lambda x: x.clone().requires_grad_(x.is_floating_point() and model.fixed_state), start)
    model.zero_grad()

    def read(index, state, size=window or ids.shape[1]):
        rows = map_tensors(lambda x: x[:, index * size : (index + 1) * size], (ids, targets, reset))
        own_ids, own_targets, own_reset = segment(model, group, *rows)
        return model(own_ids, state, targets=own_targets, reset=own_reset)

    if window:
        outputs = []

        def score(index, state):
            outputs.append(read(index, state))
            return outputs[-1].loss_sum, outputs[-1].state

        count = -(-ids.shape[1] // window)
        state = backward_through_time(count, start, lambda *at: read(*at).state, score, torch.Tensor.backward, CPU)
        output = Output(None, state, sum(x.loss_sum for x in outputs), sum(x.count for x in outputs))
    else:
        output = read(0, start)
        ends = [x for x in tensors(output.state) if x.requires_grad] if model.fixed_state else []
        (output.loss_sum + sum(x.sin().sum() for x in ends) / (group.size if group else 1)).backward()
    leaves = [x for x in (*model.parameters(), *tensors(start)) if x.requires_grad]
    sums = [
        output.loss_sum.detach(),
        output.count,
        *(torch.zeros_like(x) if x.grad is None else x.grad for x in leaves),
    ]
    if group:
        dist.all_reduce(flat := torch.cat([x.flatten() for x in sums]), group=group.process_group)
        sums = [part.view_as(x) for part, x in zip(flat.split([x.numel() for x in sums]), sums, strict=True)]
    return [x.clone() for x in (*sums, *(tensors(detach(output.state)) if model.fixed_state else ()))]


def error(model, group, length, resets, window=None):
    ids, targets, reset = rows(length, group.size)
    whole, split = (results(model, own, ids, targets, reset if resets else None, window) for own in (None, group))
    largest = max(x.abs().max() for x in whole[2:])  # a gradient that is 0 in theory holds only rounding
    return max(
        float((a - b).abs().max() / max(b.abs().max(), 1e-3 * largest)) for a, b in zip(split, whole, strict=True)
    )


def received(model, group, length):
    ids, before = segment(model, group, *torch.zeros(2, 1, length, dtype=torch.int64), None)[0], group.received
    model(ids, targets=ids).loss_sum.backward()
    return group.received - before


if __name__ == "__main__":
    runpy.run_path(ROOT / "examples/decay.py")
    torch.set_num_threads(1)
    segments.SLICE = 16
    ranks = Ranks.detect()
    with ranks.connect(torch.device("cpu")):
        group = ranks.context_group(ranks.world_size, torch.device("cpu"))
        for name in MODELS:
            model = build(name)
            errors = [error(model, group, length, True) for length in LENGTHS] + [error(model, group, 47, False)]
            errors += [error(model, group, 47, True, window=23)] if model.fixed_state else []
            length = 30 * group.size
            shared = sum(mixer.shared_bytes(30, 4) for mixer in model.backbone.mixers())
            traffic = [
                2 * (group.size - 1) * shared,
                received(model, group, length),
                received(model, group, 10 * length),
            ]
            print(json.dumps({"name": name, "errors": errors, "traffic": traffic}))
