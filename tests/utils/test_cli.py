import sys
from dataclasses import dataclass
from typing import Literal

import pytest

from longzoo.utils.command_line import parse
from longzoo.utils.errors import UserError
from longzoo.utils.text import csv_cell, printable


@dataclass(kw_only=True)
class Flags:
    max_steps: int | None = 1
    data: tuple[str, ...] = ()
    offload: bool = False
    kind: Literal["a", "b"] = "a"
    prompt: str = ""


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        (["--max_steps", "-1"], Flags(max_steps=-1)),
        (["--max-steps=None"], Flags(max_steps=None)),
        (["--data", "a b", "c", "--dataset", "d"], Flags(data=("a b", "c", "d"))),
        (["--offload", "--kind", "b"], Flags(offload=True, kind="b")),
        (["--offload", "False"], Flags(offload=False)),
        (["--offload=true", "--no_offload"], Flags(offload=False)),
        (["--no-offload", "--offload"], Flags(offload=True)),
        (["--prompt", "first", "--prompt", "last"], Flags(prompt="last")),
        (["--prompt", "- a list"], Flags(prompt="- a list")),
        (["--prompt", "-maybe"], Flags(prompt="-maybe")),
        (["--data", "-->", "-1", "--no-offload", "false", "--"], Flags(data=("-->", "-1"), offload=True)),
        (["--data=a", "b"], Flags(data=("a", "b"))),
        (["--prompt", "a_b=--c_d"], Flags(prompt="a_b=--c_d")),
        (["--prompt=--help"], Flags(prompt="--help")),
    ],
)
def test_spellings(argv, expected):
    assert parse(Flags, argv, {"dataset": "data"}) == expected


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--max-step", "1"], "no flag --max-step; did you mean --max-steps"),
        (["--max-steps"], "--max-steps: expected one argument"),
        (["--max-steps", "1.5"], "--max-steps"),
        (["--kind", "c"], "--kind cannot be 'c': input should be 'a' or 'b'"),
        (["--offload=maybe"], "--offload cannot be 'maybe': input should be a valid boolean"),
        (["--data"], "--data: expected at least one argument"),
        (["--kind", "a", "b"], "'b' belongs to no flag"),
        (["--import", "absent.py"], "--import absent.py: there is no such file"),
    ],
)
def test_mistakes_take_one_line(argv, message):
    with pytest.raises(UserError, match=message) as error:
        parse(Flags, argv)
    assert "\n" not in str(error.value)


def test_an_imported_file_runs_once_and_its_fault_is_named_by_line(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.path", sys.path[:])
    (tmp_path / "beside_it.py").write_text("WORD = 'ran'")
    (good := tmp_path / "json.py").write_text("from beside_it import WORD\nprint(WORD)")
    (bad := tmp_path / "bad.py").write_text("x = 1\nx.y")
    assert parse(Flags, ["--import", good, good]) == Flags()
    assert capsys.readouterr().out == "ran\n" and hasattr(sys.modules["json"], "dumps")
    with pytest.raises(UserError, match=r"bad\.py, line 2: AttributeError"):
        parse(Flags, ["--import", bad])


def test_text_stays_text():
    assert printable("é\x1b[2J\r\x9b\u202e\n\t") == "é\\x1b[2J\\r\\x9b\\u202e\n\t"
    assert [csv_cell(text) for text in ("=1+1", " @x", "a=b")] == ["'=1+1", "' @x", "a=b"]
