import pytest
from corpora import PROSE

from longzoo.tools import bench_train, reproduce


def test_the_recipe_runs_both_models_and_does_not_claim_what_it_did_not_see(tmp_path):
    (tmp_path / "prose.txt").write_text(PROSE, encoding="utf-8")
    reproduce.main(["ramba", "--scale", "smoke", "--data", str(tmp_path / "prose.txt"), "--output-dir", str(tmp_path)])
    report = " ".join((tmp_path / "report.md").read_text().split())
    assert "did not hold" in report  # after two updates
    assert "| RAMba | 4,096 | 0 of 1 |" in report and "| Mamba-2 | 4,096 | 0 of 1 |" in report
    assert "† second-hand" in report


def test_the_full_size_commands_parse(capsys):
    reproduce.main(["ramba", "--scale", "paper"])
    assert capsys.readouterr().out.count("389,321,344") == 2


@pytest.mark.parametrize("case", ["ramba_train", "ramba_prefill", "ramba_decode"])
def test_benchmarks_check_their_results_and_time_the_baselines(case, tmp_path):
    bench_train.main(["--cases", case, "--smoke", "--output-dir", str(tmp_path)])
    results = (tmp_path / "results.md").read_text()
    assert all(name in results for name in ("Mamba-2 alone", "NSA layers", "Llama"))
