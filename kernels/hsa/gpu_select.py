"""Chunk selection on a GPU. `select.py` states the contract.

A program scores a block of tokens against one tile of landmarks after another and keeps only each token's best.
With few tokens and many chunks, as in decoding, the chunks are shared among programs and their choices merged.
"""

import torch
import triton.language as tl
from torch import Tensor

from ..runtime.gpu import (
    at,
    block_for,
    cdiv,
    dense,
    dot,
    jit,
    launch,
    multiprocessors,
    operand_bytes,
    peel,
    segment_length,
    strided,
)
from . import gpu_readers
from .gpu_readers import add_up, find_readers, piece_of

CHUNKS_PER_TILE = 64
PROGRAMS_WANTED = 2  # per multiprocessor
SHORTEST_SHARE = 4 * CHUNKS_PER_TILE
_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


def select(
    query: Tensor, landmarks: Tensor, first: Tensor, visible: Tensor, seeds: Tensor | None, top_k: int, scale: float
) -> tuple[Tensor, Tensor]:
    (batch, length, groups, width), chunks = query.shape, landmarks.shape[1]
    places = block_for(top_k, 2)
    tokens = 64 if length > 16 and places <= 16 and operand_bytes(query) == 2 else 16
    programs = batch * cdiv(length, tokens) * groups
    share = segment_length(chunks, programs, PROGRAMS_WANTED * multiprocessors(query.device), SHORTEST_SHARE)
    shares = cdiv(chunks, share)
    indices = first.new_empty(batch, length, groups, shares * top_k)
    scores = torch.empty_like(indices, dtype=torch.float32)
    ranks = None if shares == 1 else torch.empty_like(scores)
    launch(
        _select, programs * shares, query.device, strided(query), strided(landmarks), first, visible, seeds,
        indices, scores, ranks, length, share, shares, scale, GROUPS=groups, WIDTH=width, TOP_K=top_k,
        PLACES=places, TOKENS=tokens, CHUNKS=CHUNKS_PER_TILE, BLOCK=block_for(width, 16, 128 // operand_bytes(query)),
        num_warps=4, num_stages=3,
    )  # fmt: skip
    if ranks is None:
        return indices, scores
    # The candidates come most recent first, so the stable sort gives a tie to the later chunk.
    best = ranks.argsort(dim=-1, descending=True, stable=True)[..., :top_k]
    indices, order = indices.gather(-1, best).sort(dim=-1, descending=True, stable=True)
    return indices.contiguous(), scores.gather(-1, best.gather(-1, order))


def select_backward(
    dscores: Tensor, query: Tensor, landmarks: Tensor, indices: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    (batch, length, groups, width), chunks = query.shape, landmarks.shape[1]
    sizes = {"GROUPS": groups, "WIDTH": width, "TOP_K": indices.shape[3], "num_warps": 4}
    dquery, block = query.new_empty(query.shape), block_for(width, 16, 1024)
    launch(
        _backward_query, cdiv(batch * length * groups, 1024 // block) * cdiv(width, block), query.device,
        dense(dscores), strided(landmarks), dense(indices), dquery, batch * length * groups, length, scale,
        ROWS=1024 // block, BLOCK=block, **sizes,
    )  # fmt: skip
    readers, block = find_readers(indices, chunks), block_for(width, 16, 256)
    partial = dscores.new_empty(len(readers.owners), 1, width)
    launch(
        _backward_landmarks, len(partial) * cdiv(width, block), query.device, dense(dscores), strided(query),
        tuple(readers), partial, length, chunks, batch * chunks * groups, scale,
        ROWS=16, BLOCK=block, PIECE=gpu_readers.PIECE, **sizes,
    )  # fmt: skip
    return dquery, add_up(readers, partial, landmarks[:, :, None]).view(landmarks.shape)


@jit
def _gumbel(seeds: tl.tensor, chunks: tl.tensor) -> tl.tensor:
    """`reference.gumbel_noise`."""
    bits = seeds.to(tl.uint32) + chunks.to(tl.uint32) * 0x3C6EF35F
    for _ in tl.static_range(2):
        bits = (bits ^ (bits >> 16)) * 0x045D9F3B
    return -tl.log(-tl.log((((bits ^ (bits >> 16)) >> 9).to(tl.float32) + 0.5) * (1 / (1 << 23))))


@jit
def _contest(rank: tl.tensor, chunk: tl.tensor, held_rank: tl.tensor, held: tl.tensor) -> tl.tuple:
    """Each token's best new rank and its chunk, the worst chunk that it holds, and whether the new one beats that."""
    best, worst = tl.max(rank, 1, keep_dims=True), tl.min(held_rank, 1, keep_dims=True)
    newcomer = tl.max(tl.where(rank == best, chunk, -1), 1, keep_dims=True)
    leaver = tl.min(tl.where(held_rank == worst, held, 2**31 - 1), 1, keep_dims=True)
    return best, newcomer, leaver, (best > worst) | ((best == worst) & (newcomer > leaver) & (best >= -_LARGEST))


@jit(do_not_specialize=["length", "share", "shares"])
def _select(
    query: tl.tuple, landmarks: tl.tuple, first: tl.tensor, visible: tl.tensor, seeds: tl.tensor,
    indices: tl.tensor, scores: tl.tensor, ranks: tl.tensor,
    length: tl.tensor, share: tl.tensor, shares: tl.tensor, scale: tl.tensor,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr,
    PLACES: tl.constexpr, TOKENS: tl.constexpr, CHUNKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """indices, scores, ranks: (batch, length, groups, shares, TOP_K), with the last share of the chunks first."""
    rest, part = peel(tl.program_id(0), shares)
    rest, group = peel(rest, GROUPS)
    batch, block = peel(rest, (length + TOKENS - 1) // TOKENS)
    t = (block * TOKENS + tl.arange(0, TOKENS))[:, None]
    real, token = t < length, batch.to(tl.int64) * length + t
    start = (shares - 1 - part).to(tl.int32) * share
    low = tl.maximum(tl.load(first + token, real, 0), start)
    high = tl.minimum(tl.load(visible + token, real, 0), start + share)
    lowest, highest = tl.min(tl.where(low < high, low, start + share)), tl.max(high)

    # An empty place holds a negative chunk of its own and loses to anything; one beyond TOP_K never loses.
    place = tl.broadcast_to(tl.arange(0, PLACES)[None, :], (TOKENS, PLACES))
    held, held_rank = (
        tl.where(place < TOP_K, -1 - place, 2**31 - 1),
        tl.where(place < TOP_K, float("-inf"), float("inf")),
    )
    held_score = tl.zeros((TOKENS, PLACES), tl.float32)
    for base in range(lowest, highest, CHUNKS):
        chunk, score = base + tl.arange(0, CHUNKS), tl.zeros((TOKENS, CHUNKS), tl.float32)
        for column in range(0, WIDTH, BLOCK):
            r = (column + tl.arange(0, BLOCK))[None, :]
            asked = tl.load(at(query, (batch, t, group)) + r, real & (r < WIDTH), 0.0)
            marks = tl.load(
                at(landmarks, (batch, chunk[:, None], group)) + r, (chunk < highest)[:, None] & (r < WIDTH), 0.0
            )
            score = dot(asked, tl.trans(marks), score)
        score *= scale
        rank = score
        if seeds is not None:
            rank = score + _gumbel(tl.load(seeds + token * GROUPS + group, real, 0), chunk[None, :])
        rank = tl.where(rank != rank, float("inf"), tl.minimum(tl.maximum(rank, -_LARGEST), _LARGEST))
        rank = tl.where((low <= chunk[None, :]) & (chunk[None, :] < high), rank, float("-inf"))
        best, newcomer, leaver, wins = _contest(rank, chunk[None, :], held_rank, held)
        while tl.max(wins.to(tl.int32)) > 0:  # soon rare: most tiles hold nothing better
            taken, swap = chunk[None, :] == newcomer, wins & (held == leaver)
            held_score = tl.where(swap, tl.sum(tl.where(taken, score, 0.0), 1, keep_dims=True), held_score)
            held, held_rank = tl.where(swap, newcomer, held), tl.where(swap, best, held_rank)
            rank = tl.where(taken, float("-inf"), rank)
            best, newcomer, leaver, wins = _contest(rank, chunk[None, :], held_rank, held)

    later = tl.zeros((TOKENS, PLACES), tl.int32)  # how many of a token's chunks come after each
    for other in range(TOP_K):
        later += (tl.sum(tl.where(place == other, held, 0), 1, keep_dims=True) > held).to(tl.int32)
    slots, inside = ((token * GROUPS + group) * shares + part) * TOP_K + later, real & (place < TOP_K)
    tl.store(indices + slots, tl.maximum(held, -1), inside)
    tl.store(scores + slots, held_score, inside)
    if ranks is not None:
        tl.store(ranks + slots, held_rank, inside)


@jit(do_not_specialize=["count", "length"])
def _backward_query(
    dscores: tl.tensor, landmarks: tl.tuple, indices: tl.tensor, dquery: tl.tensor, count: tl.tensor, length: tl.tensor,
    scale: tl.tensor,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    tile, block = peel(tl.program_id(0), (WIDTH + BLOCK - 1) // BLOCK)
    row, r = (tile.to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None], (block * BLOCK + tl.arange(0, BLOCK))[None, :]
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for slot in range(TOP_K):
        chunk = tl.load(indices + row * TOP_K + slot, row < count, -1)
        marks = tl.load(
            at(landmarks, (row // GROUPS // length, chunk, row % GROUPS)) + r, (chunk >= 0) & (r < WIDTH), 0.0
        )
        total += tl.load(dscores + row * TOP_K + slot, chunk >= 0, 0.0) * marks.to(tl.float32)
    tl.store(dquery + row * WIDTH + r, total * scale, (row < count) & (r < WIDTH))


@jit(do_not_specialize=["length", "chunks", "lists"])
def _backward_landmarks(
    dscores: tl.tensor, query: tl.tuple, readers: tl.tuple, partial: tl.tensor,
    length: tl.tensor, chunks: tl.tensor, lists: tl.tensor, scale: tl.tensor,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:  # fmt: skip
    piece, block = peel(tl.program_id(0), (WIDTH + BLOCK - 1) // BLOCK)
    owner, first, count = piece_of(readers, piece, lists, PIECE)
    batch, r = owner // GROUPS // chunks, (block * BLOCK + tl.arange(0, BLOCK))[None, :]
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for base in range(0, count, ROWS):
        row = (base + tl.arange(0, ROWS))[:, None]
        slot = tl.load(readers[0] + first + row, row < count, 0)
        t = slot // (GROUPS * TOP_K) - batch * length
        asked = tl.load(at(query, (batch, t, owner % GROUPS)) + r, (row < count) & (r < WIDTH), 0.0)
        total += tl.load(dscores + slot, row < count, 0.0) * asked.to(tl.float32)
    tl.store(partial + piece.to(tl.int64) * WIDTH + r, tl.sum(total, 0, keep_dims=True) * scale, r < WIDTH)
