"""--data-weights."""

import numpy as np
import pytest
import torch
from launch import make_recipe, read_metrics, with_data
from run_checks import assert_alike, refusal
from zoo import losses, tiny

import longzoo
from longzoo.train.lm import LanguageModelling, main
from longzoo.utils.data import DataSettings
from longzoo.utils.data.loading import load_mixture

SIZES, WEIGHTS = (5000, 700, 3000), (0.55, 0.42, 0.03)


@pytest.fixture
def sources(tmp_path):
    """Source n counts upwards from 10,000 n."""
    for n, size in enumerate(SIZES):
        np.save(tmp_path / f"s{n}.npy", np.arange(size, dtype=np.uint16) + 10_000 * n)
    return [tmp_path / f"s{n}.npy" for n in range(3)]


@pytest.mark.parametrize("state", ["zero", "carried"])
def test_lanes_have_the_shares_and_go_on_with_their_text(sources, state):
    flags = ["--data", *sources, "--data-weights", *WEIGHTS, "--holdout", 0, "--initial-state", state]
    recipe = with_data(
        make_recipe(
            LanguageModelling, [*flags, "--set", "vocab_size=30000", "--seq-length", 4, "--global-batch-size", 5]
        )
    )
    batches = [recipe.batch(step, range(5)) for step in range(1, 1025)]
    ids = torch.stack([batch.input_ids for batch in batches])
    assert torch.equal(ids[..., 0] // 10_000, torch.stack([batch.extra["source"] for batch in batches]))
    assert ((ids // 10_000).flatten().bincount() / ids.numel()).tolist() == pytest.approx(WEIGHTS, abs=0.005)
    assert len(ids[:448][ids[:448] < 10_000].unique()) > 0.97 * (ids[:448] < 10_000).sum()  # no repeat before the end
    assert torch.equal(recipe.batch(77, range(2, 4)).input_ids, ids[76, 2:4])
    if state == "carried":
        jumps = ids[1:, :, 0] != ids[:-1, :, -1] + 1
        assert (
            torch.equal(jumps, torch.stack([batch.reset[:, 0] for batch in batches[1:]]))
            and jumps.float().mean() < 0.03
        )


@pytest.mark.parametrize("state", ["zero", "carried"])
@pytest.mark.parametrize("weights", [(97, 2, 1), (1, 1, 1), (5, 94, 1), (3, 0, 1)])
def test_an_epoch_reads_every_source_whole(sources, weights, state):
    flags = ["--data", *sources, "--data-weights", *weights, "--holdout", 0, "--initial-state", state, "--epochs", 1]
    recipe = with_data(make_recipe(LanguageModelling, [*flags, "--set", "vocab_size=30000", "--seq-length", 32]))
    steps = recipe.parts.rows.available_steps()
    read = torch.cat([recipe.batch(step + 1, range(16)).input_ids for step in range(steps)]).unique()
    whole = [(size - 1) // 32 * 32 if weight else 0 for size, weight in zip(SIZES, weights, strict=True)]
    assert (read // 10_000).bincount(minlength=3).tolist() == whole
    assert steps <= 1.1 * len(recipe.train_data) / (16 * 32) + 128


def test_a_mixture_is_a_corpus_in_those_shares(sources):
    mixture, held_out = load_mixture(DataSettings(data=tuple(map(str, sources))), WEIGHTS, None, vocab_size=30_000)
    ids, starts = mixture.read(0, len(mixture))
    assert (np.bincount(ids // 10_000) / len(ids)).tolist() == pytest.approx(WEIGHTS, abs=1e-4)
    assert sorted({*ids} | {*held_out.read(0, len(held_out))[0]}) == sorted(np.concatenate([*map(np.load, sources)]))
    assert not {*ids} & {*held_out.read(0, len(held_out))[0]}
    assert [mixture.document_span(n)[0] for n in range(mixture.document_count)] == np.flatnonzero(starts).tolist()


def test_the_loss_is_logged_by_source(tmp_path):
    texts, model = {"digits": "0123456789" * 30, "words": "to be or not " * 30}, tiny("hybrid-window")
    for name, text in texts.items():
        (tmp_path / f"{name}.txt").write_text(text)
    flags = dict(data_weights=[1, 1], seq_length=8, bptt_windows=2, global_batch_size=2, max_steps=3, holdout=0.1)
    data, flags = [tmp_path / f"{name}.txt" for name in texts], flags | {"sample_tokens": 0}
    for name, size in (("whole", 2), ("pieces", 1)):
        longzoo.fit(model, data, micro_batch_size=size, output_dir=tmp_path / name, **flags)
    first, *_, last = read_metrics(tmp_path / "pieces")
    for name, text in texts.items():
        assert first[f"loss/{name}"] == pytest.approx(losses(model, [*text[:17].encode()]).mean(), rel=1e-5)
    assert last["eval_loss/digits"] != last["eval_loss/words"]
    assert_alike(tmp_path / "pieces", tmp_path / "whole")


@pytest.mark.parametrize(
    ("picks", "weights", "message"),
    [
        ((0, 1), [1], "1 numbers"),
        ((0, 1), [1, -1], "at least 0"),
        ((0, 1), [0, 0], "all be 0"),
        ((0, 0), [1, 1], "two sources"),
    ],
)
def test_weights_that_make_no_sense(sources, tmp_path, capsys, picks, weights, message):
    flags = ["--data", *(sources[n] for n in picks), "--data-weights", *weights, "--output-dir", tmp_path / "run"]
    assert message in refusal(capsys, main, flags)
