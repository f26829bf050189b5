import re

import numpy as np
import pytest
import torch
from corpora import write_jsonl
from oracle import Oracle, solve

from longzoo.eval.tasks.haystack import gather_text
from longzoo.eval.tasks.needles import Needles
from longzoo.train.papers.ramba.rows import Collator
from longzoo.train.papers.ramba.settings import RambaSettings
from longzoo.utils.data import DataSettings, load_corpus
from longzoo.utils.ranks import Ranks
from longzoo.utils.tokenizer import ByteTokenizer

SIZES = {"a": 100, "b": 2000, "c": 6000}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Each document repeats one letter."""
    file = write_jsonl(tmp_path_factory.mktemp("text") / "a.jsonl", [{"text": c * n} for c, n in SIZES.items()])
    return load_corpus(DataSettings(data=(str(file),)), ByteTokenizer())


def collator(corpus, **flags):
    settings = RambaSettings(**{"seq_length": 400, "global_batch_size": 4, "micro_batch_size": 4} | flags)
    return Collator(settings, ByteTokenizer(), corpus, corpus)


def as_bytes(ids):
    return bytes((ids % 256).tolist())


def test_text_is_drawn_from_documents_in_proportion_to_their_length(corpus):
    rng = np.random.default_rng(0)
    first = np.array([gather_text(corpus, 4, rng)[0] for _ in range(1000)])
    assert [np.mean(first == ord(c)) for c in SIZES] == pytest.approx([n / 8100 for n in SIZES.values()], abs=0.04)
    assert len(gather_text(corpus, 50_000, rng)) == 50_000


def test_passkey_rows_end_in_the_key_that_their_first_part_hides(corpus):
    batch = collator(corpus).batch(1, range(300))
    assert torch.equal(batch.targets[:, :-1], batch.input_ids[:, 1:])
    keys = batch.input_ids[:, -10:]
    assert (keys.min(), keys.max(), len(keys.unique(dim=0))) == (0, 255, 300)  # never the end token, 256
    ends = [as_bytes(row).index(b"|Passkey:" + as_bytes(row[-10:]) + b"|") + 20 for row in batch.input_ids]
    assert (min(ends), max(ends)) == (20, 400 // 2 - 128)


def test_needles_can_be_kept_off_the_edges_of_pieces(corpus):
    rows = collator(corpus, seq_length=84, segment_size=1, needle_margin=0, needle_piece=24).batch(1, range(100))
    assert {as_bytes(row).index(b"|Passkey:") for row in rows.input_ids} == {*range(5), *range(24, 29)}


def test_a_decoy_is_another_key_after_half_of_the_announcement():
    text, announcement = np.full(60, 256), np.frombuffer(b"|Passkey:", np.uint8)
    for seed in range(20):
        row = Needles(ByteTokenizer()).decoy(text, np.random.default_rng(seed))
        written = np.flatnonzero(row != 256)
        start = written[-1] - 19
        assert (row[start : start + 9] == announcement).sum() == 4 and len(written) == 4 + 10 + 1
        assert row[written[-1]] == ord("|") and (text == 256).all()


def test_decoys_leave_one_needle_and_its_answer(corpus):
    plain, rows = (collator(corpus, decoys=n).batch(1, range(100)).input_ids for n in (0, 5))
    for row in map(as_bytes, rows):
        assert row.count(b"|Passkey:") == 1 and b"|Passkey:" + row[-10:] + b"|" in row
    assert (rows > 127).sum() > 2 * (plain > 127).sum()  # of keys, as the text is ASCII: seven for two


def test_a_row_depends_on_the_seed_the_step_and_its_number_alone(corpus):
    rows = collator(corpus, enabling_ibs=True)
    for step in range(1, 6):
        assert torch.equal(rows.batch(step, range(2, 4)).input_ids, rows.batch(step, range(4)).input_ids[2:])
    places = [(collator(corpus, seed=seed), step) for seed in (1, 2) for step in (1, 2)]
    assert len({as_bytes(rows.batch(step, range(1)).input_ids[0, -10:]) for rows, step in places}) == 4


def test_the_loss_always_covers_the_answer_and_never_the_padding(corpus):
    batch = collator(corpus, text_fraction=0.1, answer_jitter=7).batch(1, range(100))
    starts = [solve(as_bytes(row))[0] for row in batch.input_ids]
    assert set(starts) == set(range(383, 391))
    for row, targets, start in zip(batch.input_ids, batch.targets, starts, strict=True):
        assert torch.equal(targets[start - 1 : start + 9], row[start : start + 10])
        assert (targets[start + 9 :] == -100).all()
    assert (batch.targets[:, :380] >= 0).float().mean() == pytest.approx(0.1, abs=0.01)


def test_language_model_rows_stay_inside_one_document(corpus):
    batch = collator(corpus, task="lm").batch(1, range(500))
    counts = set()
    for row, targets in zip(batch.input_ids, batch.targets, strict=True):
        counts.add(count := int((targets >= 0).sum()))
        assert re.fullmatch(rb"(a+|b+|c+)\x00?", as_bytes(row[: count + 1]))
    assert counts == {100, 399}


def test_rearranging_builds_row_i_from_part_i_of_every_row(corpus):
    def rows(**flags):
        source = collator(corpus, segment_size=4, needle_margin=0, **flags)
        return torch.stack([source.batch(step, range(4)).input_ids.view(4, 4, 100) for step in range(1, 9)])

    plain, always = rows(), rows(enabling_ibs=True, reorg_prob=1)
    assert torch.equal(rows(enabling_ibs=True, reorg_prob=0), plain)
    assert not torch.equal(always, plain)
    assert torch.equal(always[:, 1:, 1:, 50], plain[:, 1:, 1:, 50].mT)  # clear of the needle and the question


def test_mixed_ruler_rows_hold_all_four_tasks_with_their_answers(corpus):
    rows = collator(corpus, task="ruler", seq_length=600).batch(1, range(24)).input_ids
    assert (rows[:, -1] == 256).all()
    questions = set()
    for text in map(as_bytes, rows[:, :-1]):
        start, answer = solve(text)
        assert text[start:] == answer
        questions.add(text[:start].rpartition(b"|")[2][:8])
    assert len(questions) == 4


def test_validation_hides_keys_at_all_depths_and_counts_whole_keys(corpus):
    rows = collator(corpus)  # trains with the needle in the first 72 tokens
    assert rows.validate(Oracle(), Ranks())["eval_exact_match"] == 1
    assert 0.2 < rows.validate(Oracle(reach=220), Ranks())["eval_exact_match"] < 0.8
    marks = rows.validate(Oracle(slip=2), Ranks())
    assert (marks["eval_exact_match"], marks["eval_accuracy"]) == (0, 1)
