"""The synthetic tasks against plain solvers, their scoring, and training on them."""

import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from launch import ROOT, make_recipe, read_metrics, run_script, with_data
from run_checks import assert_alike, assert_identical, refusal

from longzoo import load_model
from longzoo.eval import synthetic
from longzoo.eval.scoring.accuracy import grade, wilson
from longzoo.eval.tasks.synthetic import draw, find_task
from longzoo.tools import compare, reproduce
from longzoo.train import lm

SMALL = "--set n_layer=1 d_model=32 mlp_width=0 layers=gated_delta --threads 1 --global-batch-size 4 --eval-tokens 160"


def solve_induction(ids):
    assert ids.count(0) == 2 and ids[-1] == 0
    return {len(ids) - 1: ids[ids.index(0) + 1]}


def solve_copy(ids):
    markers = [place for place, token in enumerate(ids) if token == 15]
    assert markers == list(range(len(ids) - 5, len(ids)))
    return dict(zip(markers, (token for token in ids if 0 < token < 15), strict=True))


def solve_mqar(ids):
    table = dict(zip(ids[:12:2], ids[1:12:2], strict=True))
    assert len({*table.values()}) == 6 and min(table) > 0 and max(table) < 16 <= min(table.values())
    queries = {place: token for place, token in enumerate(ids) if place >= 12 and token}
    assert sorted(queries.values()) == sorted(table) and all(place % 2 == 0 for place in queries)
    return {place: table[key] for place, key in queries.items()}


def solve_parity(ids):
    return {len(ids) - 1: ids.count(1) % 2}


SOLVERS = {
    "induction": solve_induction,
    "selective-copy,tokens=5": solve_copy,
    "mqar,pairs=6,vocab_size=32,noise=false": solve_mqar,
    "parity": solve_parity,
}


def rows_of(spec, length, count):
    task = find_task(spec)
    return [draw(task, length, np.random.default_rng(seed)) for seed in range(count)]


@pytest.mark.parametrize("spec", SOLVERS)
def test_a_plain_solver_gives_the_targets_and_no_guess_beats_chance(spec):
    answers = Counter()
    for row in (row for length in (24, 25, 200) for row in rows_of(spec, length, 400)):
        assert {at: int(x) for at, x in enumerate(row.targets) if x != -100} == SOLVERS[spec](row.ids.tolist())
        assert row.sources is None or (row.ids[row.sources] == row.answers).all()
        answers.update(row.answers.tolist())
    chance = find_task(spec).chance
    assert len(answers) == round(1 / chance) and max(answers.values()) < 1.35 * chance * answers.total()


def test_the_cue_takes_every_place_and_queries_follow_the_power_law():
    assert {int(row.sources[0]) for row in rows_of("induction", 8, 200)} == set(range(1, 7))
    slots = Counter(int(row.places[0]) // 2 for row in rows_of("mqar,pairs=1", 10, 4000))
    weights = np.arange(1, 5) ** -0.99
    assert [slots[j] / 4000 for j in range(1, 5)] == pytest.approx(weights / weights.sum(), abs=0.02)


@pytest.mark.parametrize("model", ["mamba-tiny", "llama-tiny", "ramba-tiny", "megabyte-tiny"])
@pytest.mark.parametrize("spec", ["induction", "mqar,pairs=6,vocab_size=32"])
def test_grading_in_slices_equals_one_pass(model, spec):
    torch.manual_seed(0)
    model, rows = load_model(model), rows_of(spec, 45, 3)
    logits = model(torch.tensor(np.stack([row.ids for row in rows]))).logits.detach()
    for at, row in enumerate(rows):
        row.answers[0] = logits[at, row.places[0], :256].argmax() if at else row.answers[0]  # so that some are right
    for skip in (True, False):
        for own, row, graded in zip(logits, rows, grade(model, rows, 7, skip=skip), strict=True):
            nats = -own.log_softmax(-1)[row.places, row.answers]
            torch.testing.assert_close(graded.nats, nats, atol=1e-4, rtol=1e-4)
            assert graded.right.tolist() == (own[row.places, :256].argmax(-1).numpy() == row.answers).tolist()


def test_accuracy_by_distance_of_a_model_that_sees_eight_tokens_back():
    class Nearsighted(torch.nn.Linear):
        causal, max_length, vocab_size, reserved_ids = True, None, 16, ()

        def forward(self, ids, state, **options):
            seen = ids if state is None else torch.cat((state, ids), 1)
            said = [window[window.index(0) + 1] if 0 in window[:-1] else 0 for window in seen[:, -10:].tolist()]
            logits = torch.eye(16)[said][:, None].expand(-1, ids.shape[1], -1)
            return SimpleNamespace(logits=logits, state=seen)

    cell = synthetic.measure(Nearsighted(1, 1), "induction", 32, 300, slice_length=5)
    assert [own["up_to"] for own in cell.by_distance] == [1, 2, 4, 8, 16, 32]
    assert all(own["hits"] == own["answers"] * (own["up_to"] <= 8) for own in cell.by_distance)
    assert cell.accuracy == sum(own["hits"] for own in cell.by_distance) / 300
    assert cell.interval[0] < 8 / 30 < cell.interval[1]


def test_wilsons_interval_has_newcombes_values():
    assert wilson(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    assert wilson(1, 20) == pytest.approx((0.8389, 1), abs=1e-4)


def test_short_training_rows_are_padded_after_their_answer(tmp_path):
    flags = ["--task", "parity", "--seq-length", "5", "--bptt-windows", "2", "--output-dir", tmp_path]
    batch = with_data(make_recipe(lm.LanguageModelling, flags)).batch(1, range(200))
    rows, places = (batch.targets != -100).nonzero().T
    assert rows.tolist() == list(range(200)) and {*places.tolist()} == set(range(2, 10))
    assert (batch.targets[rows, places] == batch.input_ids.sum(1) % 2).all()


def test_mamba_learns_induction_and_keeps_it_on_longer_rows(tmp_path, capsys):
    model = "--model mamba-tiny --set d_model=32 n_layer=2 --threads 1"
    recipe = "--task induction,vocab_size=6 --seq-length 12 --max-steps 400 --learning-rate 0.01"
    lm.main([*model.split(), *recipe.split(), "--output-dir", str(tmp_path / "run")])
    synthetic.main(["--model", str(tmp_path / "run"), "--trials", "64", "--output-dir", str(tmp_path)])
    cells = json.loads((tmp_path / "synthetic.json").read_text())["cells"]
    assert [cell["length"] for cell in cells] == [12, 24, 48, 96, 192]
    assert read_metrics(tmp_path / "run")[-1]["eval_accuracy"] > 0.95 and cells[1]["accuracy"] > 0.9
    assert load_model(tmp_path / "run").config.vocab_size == 6 and (tmp_path / "synthetic.png").exists()
    compare.main([str(tmp_path / "run"), "--output-dir", str(tmp_path / "table")])
    assert "accuracy" in (tmp_path / "table/table.csv").read_text()


def test_a_task_of_ones_own_resumes_and_does_not_depend_on_the_ranks(tmp_path, capsys):
    own = ["--import", str(ROOT / "examples/arithmetic.py")]

    def flags(name, steps, task="arithmetic,modulus=3"):
        more = f"--task {task} --seq-length 16 --lr-schedule constant --warmup-steps 0 --max-steps {steps}"
        return [*own, *SMALL.split(), *more.split(), "--output-dir", str(tmp_path / name)]

    for name, steps in (("whole", 4), ("resumed", 2), ("resumed", 4)):
        lm.main(flags(name, steps))
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
    run_script("train/lm.py", *flags("ranks", 4), "--strategy", "fsdp", ranks=2)
    assert_alike(tmp_path / "ranks", tmp_path / "whole")
    assert "the task has changed" in refusal(capsys, lm.main, flags("whole", 5, "arithmetic,modulus=4"))
    synthetic.main([*own, "--model", str(tmp_path / "whole"), "--lengths", "10", "--output-dir", str(tmp_path)])
    assert "a guess scores 33.3%" in capsys.readouterr().out
    for row in rows_of("arithmetic", 12, 50):
        assert row.answers == eval("".join("01234+-*="[token] for token in row.ids[:-1])) % 5


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("--task copy", "one of induction, selective-copy, mqar, parity"),
        ("--task mqar,pair=3", "did you mean 'pairs'"),
        ("--task mqar,pairs=many", "pairs"),
        ("--task mqar,pairs=5000", "under half"),
        ("--task selective-copy --seq-length 31", "at least 32"),
        ("--task parity --data a.txt", "--data has no effect"),
        ("--task parity --tokenizer bytes", "--tokenizer has no effect"),
        ("--task parity --initial-state carried", "continues another"),
        ("--task mqar --model megabyte-tiny", "8,192 ids and the model only"),
    ],
)
def test_mistakes_end_in_one_line(tmp_path, capsys, more, cause):
    assert cause in refusal(capsys, lm.main, [*more.split(), "--output-dir", str(tmp_path / "run")])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (([0, 1, 1], 2, 1), "gave the shape"),
        (([0, 5], 1, 1), "ids run from 0 to 5"),
        (([0, 1], 2, 1), "places run from 2 to 2"),
        (([0, 1], [0, 1], 1), "as many places as answers"),
        (([0, 1], [], []), "at least one answer"),
    ],
)
def test_a_faulty_task_is_named(row, cause):
    with pytest.raises(ValueError, match=cause):
        draw(SimpleNamespace(vocab_size=2, row=lambda length, rng: row), 2, None)


@pytest.mark.parametrize("name", ["induction", "mixers"])
def test_the_experiments_report_what_their_models_score(name, tmp_path):
    reproduce.main([name, "--scale", "smoke", "--output-dir", str(tmp_path)])
    run, task, length = {
        "induction": ("mamba", "induction", 512),
        "mixers": ("mqar/mamba3-d_state=16/rate-0.001-seed-0-at-64", "mqar,vocab_size=256,noise=false,pairs=16", 64),
    }[name]
    accuracy = synthetic.measure(load_model(tmp_path / run), task, length, 2).accuracy
    line = {"induction": "| 512 |", "mixers": "| mamba3 | 18,048 |"}[name]
    assert f"{line} {100 * accuracy:.1f} " in " ".join((tmp_path / "report.md").read_text().split())
