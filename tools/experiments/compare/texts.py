"""The bytes that all models share: blocks from all over the corpus, as raw files."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ....files import write_file
from ....utils.data import Corpus
from ....utils.errors import UserError
from ..lab import Lab


def write_texts(lab: Lab, train_bytes: int, block: int, search_blocks: int, test_blocks: int) -> None:
    """train.bin is shuffled, so that a script that reads in order sees as much variety as one that shuffles.

    search.bin chooses the learning rates and test.bin, which shares no byte with it, gives the results.
    """
    train, valid = lab.corpora
    rng = np.random.default_rng(0)
    held_out = _blocks(valid, search_blocks + test_blocks, block, rng, "--valid-data")
    texts = {"search": held_out[:search_blocks], "test": held_out[search_blocks:]}
    texts["train"] = _blocks(train, -(-train_bytes // block), block, rng, "--data")
    for name, blocks in texts.items():
        write_file(text_path(lab, name), blocks.tobytes())


def text_path(lab: Lab, name: str) -> Path:
    return lab.folder / "texts" / f"{name}.bin"


def read_blocks(path: Path, block: int) -> NDArray[np.int64]:
    return np.fromfile(path, np.uint8).astype(np.int64).reshape(-1, block)


def _blocks(corpus: Corpus, count: int, size: int, rng: np.random.Generator, flag: str) -> NDArray[np.uint8]:
    """`count` blocks at even distances, in random order. The id that ends a document becomes a newline."""
    if len(corpus) < count * size:
        raise UserError(f"the comparison needs {count * size:,} bytes of {flag}, and there are {len(corpus):,}")
    ids = np.stack([corpus.read(int(index) * (len(corpus) // count), size)[0] for index in rng.permutation(count)])
    return np.where(ids < 256, ids, ord("\n")).astype(np.uint8)
