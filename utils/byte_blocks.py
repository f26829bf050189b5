"""MEGABYTE's view of a corpus: blocks of equal length in which every byte is predicted, the first one included."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..models.base import IGNORE, LanguageModel
from .data import Corpus
from .scoring import Score, Tally
from .shuffle import shuffled
from .training import Batch
from .training.ranks import Ranks
from .training.validation import spread


def count_blocks(corpus: Corpus, length: int) -> int:
    return -(-len(corpus) // length)


def read_blocks(corpus: Corpus, blocks: Sequence[int | None], length: int, pad_id: int) -> Batch:
    """Each block is its own target. Padding fills the corpus's last block on the right, and all of a None."""
    ids = torch.full((len(blocks), length), pad_id)
    for row, block in enumerate(blocks):
        if block is not None:
            piece = corpus.read(block * length, min(length, len(corpus) - block * length))[0]
            ids[row, : len(piece)] = torch.from_numpy(piece)
    return Batch(ids, ids.masked_fill(ids == pad_id, IGNORE))


def block_at(draw: int, blocks: int, epochs: int | None, seed: int | None) -> int | None:
    """The block that a run reads as its row number `draw`, or None past its last epoch. No seed, no shuffling."""
    epoch, place = divmod(draw, blocks)
    if epochs is not None and epoch >= epochs:
        return None
    return place if seed is None else shuffled([draw], blocks, seed)[0]


@torch.no_grad()
def score_lengths(
    model: LanguageModel,
    corpus: Corpus,
    lengths: Sequence[int],
    ranks: Ranks,
    device: torch.device,
    batch_tokens: int,
    most_tokens: int | None = None,
) -> list[Score]:
    """Score the same bytes, cut at each of `lengths`, which must divide the longest. All ranks share the work.

    The loss counts end tokens, as training does; bits per byte leaves them out.
    """
    longest = max(lengths)
    spans = spread(count_blocks(corpus, longest), most_tokens and most_tokens // longest)
    scores = []
    for length in lengths:
        parts, tally = longest // length, Tally()
        blocks = [n for span in spans for n in range(span * parts, (span + 1) * parts) if n * length < len(corpus)]
        for own in ranks.deal(len(blocks), max(1, batch_tokens // length)):
            chosen = [None if index is None else blocks[index] for index in own]
            batch = read_blocks(corpus, chosen, length, model.config.pad_id)
            logits = model(batch.input_ids[:, :-1].to(device), with_first=True).logits.flatten(0, 1).float()
            nats = nn.functional.cross_entropy(logits, batch.targets.flatten().to(device), reduction="none")
            nats, is_byte = nats.view_as(batch.targets).cpu().double(), batch.input_ids < 256
            tally.add(torch.stack((nats, batch.targets != IGNORE, nats * is_byte, is_byte), -1).sum(1, keepdim=True))
        tally.sums = ranks.sum(tally.sums)
        scores.append(tally.score())
    return scores


class StackNorms:
    """The sizes of what enters and leaves the two stacks, over all the rows of an update."""

    _PLACES = ("global_in", "global_out", "local_in", "local_out")

    def __init__(self, device: torch.device) -> None:
        self._sums = torch.zeros(len(self._PLACES), 2, dtype=torch.float64, device=device)  # Σx², and how many x

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        stacks = model.get_submodule("global_stack"), model.get_submodule("local_stack")
        hooks = [stack.register_forward_hook(partial(self._note, 2 * index)) for index, stack in enumerate(stacks)]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def collect(self, ranks: Ranks) -> dict[str, float]:
        """L2 norms and, since those grow with the batch, RMS values. Starts the sums anew."""
        metrics: dict[str, float] = {}
        for place, (squares, count) in zip(self._PLACES, ranks.sum(self._sums).tolist(), strict=True):
            metrics |= {f"{place}_norm": squares**0.5, f"{place}_rms": (squares / count) ** 0.5}
        self._sums.zero_()
        return metrics

    def _note(self, first: int, _: nn.Module, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, Any]) -> None:
        for place, tensor in enumerate((inputs[0], outputs[0]), first):
            self._sums[place, 0] += torch.linalg.vector_norm(tensor.detach(), dim=-1).double().square().sum()
            self._sums[place, 1] += tensor.numel()
