"""The sweep's search for the best rate, its verdict, and its tables' treatment of names."""

import math
import shutil
import subprocess

import numpy as np
import pytest
from scipy import stats

from longzoo.tools.sweeping.search import tune
from longzoo.tools.sweeping.verdict import judge
from longzoo.utils.tables import latex_table

GRID = (1e-3, 3e-3, 1e-2)


def search(loss, rates=GRID, widenings=3):
    """The result, and the trials in the groups that were asked for together."""
    waves = []

    def run(trials):
        waves.append([(trial.rate, trial.seed) for trial in trials])
        return [loss(trial.rate, trial.seed) for trial in trials]

    return tune(run, float, rates, (5, 6), widenings), waves


@pytest.mark.parametrize(
    ("best", "rates", "chosen", "added"),
    [
        (3e-3, GRID, 3e-3, []),
        (3e-2, GRID, 3e-2, [3e-2, 0.1]),
        (1e-3, GRID[::-1], 1e-3, [3e-4]),
        (1e3, GRID, 0.3, [3e-2, 0.1, 0.3]),
        (8e-3, (1e-3, 2e-3, 4e-3), 8e-3, [8e-3, 16e-3]),
        (0.0102, (0.01, 0.0101), 0.0102, [0.0102, 0.0103]),
        (1.0, (1e-9, 1.0), 1.0, [10.0]),
        (1.0, (1e-3,), 1e-3, []),
    ],
)
def test_the_grid_grows_until_the_best_rate_is_inside(best, rates, chosen, added):
    tuned, waves = search(lambda rate, seed: math.log(rate / best) ** 2 + seed, rates)
    assert waves == [
        [(rate, 5) for rate in sorted(rates)],
        *([(rate, 5)] for rate in added),
        [(chosen, 5), (chosen, 6)],
    ]
    assert tuned.rate == chosen and list(tuned.search) == sorted([*rates, *added])
    assert tuned.seeds[1] == pytest.approx(tuned.seeds[0] + 1)


def test_rates_that_diverge_are_passed_over():
    tuned, _ = search(lambda rate, seed: math.nan if rate > 5e-4 else -rate)
    assert (tuned.rate, list(tuned.search)) == (3e-4, [1e-4, 3e-4, *GRID])
    tuned, _ = search(lambda rate, seed: math.inf if (rate, seed) == (1e-2, 6) else -rate, widenings=0)
    assert (tuned.rate, tuned.unstable, tuned.seeds) == (3e-3, [1e-2], [-3e-3, -3e-3])
    tuned, _ = search(lambda rate, seed: math.inf)
    assert (tuned.rate, tuned.seeds) == (3e-5, [math.inf, math.inf])


def test_the_interval_is_welchs():
    ours, theirs = [2.31, 2.28, 2.35, 2.30], [2.40, 2.52, 2.47]
    expected = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval(0.95)
    verdict, difference, *ends = judge(ours, theirs)
    assert (verdict, difference, ends) == ("better", pytest.approx(2.31 - 7.39 / 3), pytest.approx(expected))
    assert judge(theirs, ours).verdict == "worse"


def test_equal_models_are_told_apart_at_most_one_time_in_twenty():
    rng = np.random.default_rng(0)
    verdicts = [judge(*rng.normal(2, 0.01, (2, 3)).tolist()).verdict for _ in range(3000)]
    assert 0.01 < verdicts.count("better") / 3000 <= 0.025 and 0.01 < verdicts.count("worse") / 3000 <= 0.025


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [
        ([1.0], [9.0], "tie"),
        ([1.0, 1.0], [1.0, 1.0], "tie"),
        ([1.0, math.inf], [9.0, 9.1], "worse"),
        ([9.0, 9.1], [1.0, math.inf], "better"),
        ([math.inf], [math.inf], "tie"),
    ],
)
def test_verdicts_without_a_spread(ours, theirs, verdict):
    assert judge(ours, theirs).verdict == verdict


NAMES = [r"\input{x} & 50% #1", "[3pt] a--b $x^2$ <|>", "*{~}", "αβγδεζηθικλμνξπρστυφχψω ΓΔΘΛΞΠΣΥΦΨΩ"]


def test_names_are_escaped_for_latex():
    assert latex_table(["a_b"], [[name] for name in NAMES], "l").splitlines()[2:7] == [
        r"a\_b \\",
        r"\midrule",
        r"\textbackslash{}input\{x\} \& 50\% \#1 \\",
        r"{[}3pt{]} a-{}-b \$x\textasciicircum{}2\$ \textless{}\textbar{}\textgreater{} \\",
        r"{*}\{\textasciitilde{}\} \\",
    ]


@pytest.mark.skipif(not all(map(shutil.which, ("pdflatex", "pdftotext"))), reason="it needs pdflatex and pdftotext")
def test_latex_prints_names_as_they_are(tmp_path):
    table = latex_table(["name"], [[name] for name in NAMES], "l")
    document = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{table}\end{{document}}"
    (tmp_path / "a.tex").write_text(document)
    subprocess.run(["pdflatex", "-halt-on-error", "a.tex"], cwd=tmp_path, check=True, capture_output=True)
    text = subprocess.run(["pdftotext", "a.pdf", "-"], cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert all(part in text for part in (r"\input{x} & 50% #1", "[3pt] a--b $x", "*{"))
