import json

from longzoo.tools import reproduce


def test_the_recipe_trains_on_the_same_rows_in_two_orders(tmp_path):
    reproduce.main(["amber", "--scale", "smoke", "--output-dir", str(tmp_path)])
    mixed, in_turn = (
        [
            line
            for chunk in (0, 1)
            for line in (tmp_path / "data" / at / f"train_{chunk}.jsonl").read_text().splitlines()
        ]
        for at in ("mixed/train", "sorted")
    )
    assert in_turn == sorted(mixed, key=lambda line: json.loads(line)["source"] == "code") != mixed
    assert "Held-out loss after each chunk" in (tmp_path / "report.md").read_text()


def test_the_paper_commands_resolve(tmp_path, capsys):
    reproduce.main(["amber", "--scale", "paper", "--output-dir", str(tmp_path)])
    assert "--n-chunks 360" in capsys.readouterr().out
