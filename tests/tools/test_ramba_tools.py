import pytest
from corpora import PROSE

from longzoo.tools import bench_train, reproduce
from longzoo.tools.comparing.runs import read_run
from longzoo.utils.run_record import training_settings


def test_the_recipe_runs_both_models_and_does_not_claim_what_it_did_not_see(tmp_path):
    (tmp_path / "prose.txt").write_text(PROSE, encoding="utf-8")
    reproduce.main(["ramba", "--scale", "smoke", "--data", str(tmp_path / "prose.txt"), "--output-dir", str(tmp_path)])
    report = " ".join((tmp_path / "report.md").read_text().split())
    assert "did not hold" in report  # after two updates
    assert all(f"| {name} | 4,096 | 1 | 0.0 % | 0 of 1 |" in report for name in ("RAMba", "Mamba-2"))
    assert "† second-hand" in report


def test_the_readers_stages_follow_each_other_and_mamba_gets_their_flops(tmp_path):
    (text := tmp_path / "prose.txt").write_text(PROSE, encoding="utf-8")
    reproduce.main(["ramba_reader", "--scale", "smoke", "--data", text, "--valid-data", text, "--output-dir", tmp_path])
    stages = ("pretrained", "short-rows", "tuned")
    starts = [training_settings(tmp_path / stage)["checkpoint_path"] for stage in stages]
    assert starts == [None, *(str(tmp_path / stage) for stage in stages[:-1])]
    *ours, theirs = (read_run(tmp_path / stage, ()).spent["flops"] for stage in (*stages, "mamba2"))
    assert theirs[-1] == pytest.approx(sum(own[-1] for own in ours), abs=theirs[0] / 2)
    assert "It recalls 0.0% of the keys" in (tmp_path / "report.md").read_text()


def test_the_full_size_commands_parse(capsys):
    reproduce.main(["ramba", "--scale", "paper"])
    assert capsys.readouterr().out.count("389,321,344") == 2


@pytest.mark.parametrize("case", ["ramba_train", "ramba_prefill", "ramba_decode"])
def test_benchmarks_check_their_results_and_time_the_baselines(case, tmp_path):
    bench_train.main(["--cases", case, "--smoke", "--output-dir", str(tmp_path)])
    results = (tmp_path / "results.md").read_text()
    assert all(name in results for name in ("Mamba-2 alone", "NSA layers", "Llama"))
