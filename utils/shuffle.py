"""A shuffled order of any size that takes no memory and allows random access."""

import hashlib
from collections.abc import Iterable

_ROUNDS = 6


def shuffled(positions: Iterable[int], count: int, seed: int) -> list[int]:
    """The items at `positions` of an endless sequence of passes over 0..count-1, each in an order of its own."""
    return [_permute(position % count, count, f"{seed} {position // count}") for position in positions]


def _permute(index: int, count: int, key: str) -> int:
    """A Feistel network permutes the numbers below a power of four. It repeats until the result is below `count`."""
    bits = max(2, -(-(count - 1).bit_length() // 2))
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for round_number in range(_ROUNDS):
            digest = hashlib.blake2b(f"{key} {round_number} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ int.from_bytes(digest) & mask
        if (index := left << bits | right) < count:
            return index
