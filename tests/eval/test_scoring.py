import math

import numpy as np
import pytest
import torch
from zoo import CAUSAL, losses, tiny

from longzoo.eval.scoring.rows import Ids, Row, Tally, position_buckets, score_rows
from longzoo.utils.shuffle import shuffled
from longzoo.utils.tokenizer import tokenizer_of


@pytest.mark.parametrize("kind", CAUSAL)
def test_streamed_buckets_equal_one_plain_pass_per_row(kind):
    model = tiny(kind)
    tokenizer = tokenizer_of(model)
    texts = [np.random.default_rng(n).integers(256, size=n).tolist() for n in (70, 3, 41)]
    texts[0][20] = tokenizer.eos_id
    rows = [Row(Ids([9, *text]), 1, 1 + len(text), tokenizer.eos_id) for text in texts]
    buckets = [*position_buckets(71), (1, 71)]
    assert buckets == [(1, 16), (16, 32), (32, 64), (64, 71), (1, 71)]
    scores = score_rows(model, rows, tokenizer.token_bytes, buckets, batch_size=2, slice_length=13).scores()
    plain = [(losses(model, [tokenizer.eos_id, *text]), np.array(text)) for text in texts]
    for (first, stop), score in zip(buckets, scores, strict=True):
        nats, ids = (np.concatenate([row[part][first - 1 : stop - 1] for row in plain]) for part in (0, 1))
        assert (score.tokens, score.bytes) == (len(ids), (ids < 256).sum())
        assert score.loss == pytest.approx(nats.mean(), rel=1e-5)
        assert score.bits_per_byte == pytest.approx(nats[ids < 256].mean() / math.log(2), rel=1e-5)
    assert [score.rows for score in scores] == [3, 2, 2, 1, 3] and scores[3].loss_error is None


def test_standard_error_is_the_spread_of_repeated_estimates():
    generator, estimates = np.random.default_rng(0), []
    for _ in range(500):
        tokens = generator.integers(10, 200, size=60)
        nats, tally = tokens * generator.normal(2.0, 0.3, size=60), Tally()
        tally.add(torch.tensor(np.stack([nats, tokens, nats, 4 * tokens], -1))[:, None])
        estimates.append(tally.score()[:4])
    loss, loss_error, bits, bits_error = np.array(estimates).T
    assert loss_error.mean() == pytest.approx(loss.std(), rel=0.08)
    assert bits_error.mean() == pytest.approx(bits.std(), rel=0.08)


@pytest.mark.parametrize("count", [1, 2, 16, 17, 1000])
def test_each_pass_of_a_shuffle_is_a_new_permutation(count):
    first, second, other = (
        shuffled(range(n * count, (n + 1) * count), count, seed) for n, seed in [(0, 0), (1, 0), (0, 1)]
    )
    assert sorted(first) == sorted(second) == list(range(count))
    assert count < 16 or len({tuple(first), tuple(second), tuple(other), tuple(range(count))}) == 4
