"""Attention written out token by token, and random calls of it."""

import random

import torch

from longzoo.models.layers.attend import alibi_slopes


def by_definition(q, k, v, reset, mask, causal, window, slopes):
    """Drop the padding, cut each row into documents and attend inside each one."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    out = torch.zeros_like(q)
    for row in range(len(q)):
        real = mask[row].nonzero()[:, 0]
        for index in real.tensor_split(reset[row, real].nonzero()[:, 0]):
            distance = torch.arange(len(index))[:, None] - torch.arange(len(index))
            scores = q[row, :, index] @ k[row, :, index].mT / q.shape[-1] ** 0.5
            if slopes is not None:
                scores = scores - slopes[:, None, None] * distance.abs()
            if causal:
                scores = scores.masked_fill(distance < 0, -torch.inf)
            if window is not None:
                scores = scores.masked_fill(distance.abs() > window, -torch.inf)
            out[row, :, index] = scores.softmax(-1) @ v[row, :, index]
    return out


def random_case(seed):
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    length, kv_heads = pick([1, 7, 37]), pick([1, 2, 4])
    q, k, v = (torch.randn(2, heads, length, 8, requires_grad=True) for heads in (4, kv_heads, kv_heads))
    reset = pick([None, torch.rand(2, length) < 0.1])
    mask = pick([None, (torch.rand(2, length) < 0.7) | (torch.arange(length) == length // 2)])
    return q, k, v, reset, mask, pick([None, 0, 5]), pick([None, alibi_slopes(4)])


def filled(flags, value, q):
    return torch.full((len(q), q.shape[2]), value) if flags is None else flags
