"""The rule by which commands write."""

import hashlib
import json
import math
import os
import socket
import subprocess
import sys

import pytest

from longzoo.files import LEDGER, claim, discard, publishing, reserve, spelled, write_file, write_json, writing_as
from longzoo.models.formats.json_file import read_json
from longzoo.train.papers.d3pm.pages import denoising_page
from longzoo.utils.plots import heat_map, line_plot
from longzoo.utils.tokenizer import ByteTokenizer


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("act", [lambda file: write_file(file, "ours"), claim, discard, reserve])
@pytest.mark.parametrize("author", ["the user", "another command", "the user, later"])
def test_a_command_leaves_what_it_did_not_write(tmp_path, act, author):
    file = tmp_path / "out.txt"
    with writing_as({"the user": None, "another command": "other"}.get(author, "this")):
        write_file(file, "mine" if author != "the user, later" else "ours")
    file.write_text("mine")
    with writing_as("this"), pytest.raises(FileExistsError, match=r"out\.txt was not written by this command"):
        act(file)
    assert file.read_text() == "mine"


def test_a_command_replaces_its_own_file_and_an_empty_one_even_in_a_folder_that_moved(tmp_path):
    (folder := tmp_path / "a").mkdir()
    (folder / "out.txt").touch()
    with writing_as("this"):
        write_file(folder / "out.txt", "first")
        write_file(folder.rename(tmp_path / "b") / "out.txt", "second")
    assert (tmp_path / "b/out.txt").read_text() == "second"
    assert names(tmp_path / "b") == [LEDGER, "out.txt"]


def test_an_input_is_never_an_output_under_any_name(tmp_path):
    with writing_as("this"):
        write_file(tmp_path / "out.txt", "ours")
        (tmp_path / "link").symlink_to("out.txt")
        with pytest.raises(FileExistsError, match="is an input"):
            claim(tmp_path / "out.txt", inputs=[tmp_path / "link"])


def test_a_report_from_before_ledgers_is_replaced_with_its_side_files(tmp_path):
    write_json(tmp_path / "a.json", {"format_version": 1, "settings": {}})
    write_json(tmp_path / "b.json", {"format_version": 1, "blocks": {}})
    for name in ("a.csv", "b.csv"):
        write_file(tmp_path / name, ",128,256\nmodel,9.5,9.1\n")
    write_json(tmp_path / "c.json", {"format_version": 1, "settings": {}})
    write_file(tmp_path / "c.csv", "my,own")
    with writing_as("this"):
        claim(tmp_path / "a.csv", tmp_path / "a.json")
        write_file(tmp_path / "a.csv", "new")
        for name in "bc":
            with pytest.raises(FileExistsError):
                claim(tmp_path / f"{name}.csv", tmp_path / f"{name}.json")
    assert (tmp_path / "a.csv").read_text() == "new"


def test_a_replaced_folder_keeps_the_files_that_were_put_there(tmp_path):
    for version in ("old", "new"):
        with publishing(tmp_path / "model", folder=True) as draft:
            (draft / "weights").write_text(version)
        (tmp_path / "model" / f"notes-on-{version}").write_text("mine")
    assert names(tmp_path) == ["model"]
    assert names(tmp_path / "model") == ["notes-on-new", "notes-on-old", "weights"]
    assert (tmp_path / "model/weights").read_text() == "new"


def test_only_a_dead_writers_draft_is_cleared(tmp_path):
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as dead:
        pass
    host = socket.gethostname()
    live = [f".partial-out@{host}@{os.getppid()}", f".partial-out@elsewhere@{dead.pid}"]
    for name in (*live, f".partial-out@{host}@{dead.pid}"):
        (tmp_path / name).touch()
    write_file(tmp_path / "out", "whole")
    assert names(tmp_path) == sorted([*live, "out"])


def test_a_pipe_is_written_to_and_stays(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    with writing_as("this"):
        claim(pipe)
        write_file(pipe, "ours")
    assert os.read(reader, 9) == b"ours" and pipe.is_fifo()
    os.close(reader)


def test_a_page_from_before_ledgers_is_replaced(tmp_path):
    write_file(page := tmp_path / "steps.html", denoising_page("runs/a, 2 steps", [(0, [[97]])], ByteTokenizer(), None))
    with writing_as("this"):
        claim(page)
        write_file(page, "new")
    assert page.read_text() == "new"


def test_json_is_valid_whatever_the_numbers(tmp_path):
    value = {"limit": [0.5, math.inf]}
    write_json(tmp_path / "plain.json", value)
    write_json(tmp_path / "exact.json", spelled(value))
    assert json.loads((tmp_path / "plain.json").read_text()) == {"limit": [0.5, None]}
    assert json.loads((tmp_path / "exact.json").read_text(), parse_constant=pytest.fail)
    assert read_json(tmp_path / "exact.json") == value


def change_last_byte(file):
    with file.open("r+b") as stream:
        stream.seek(-1, os.SEEK_END)
        stream.write(b"!")


@pytest.mark.parametrize("ledger", ["whole", "first 16 MiB"])
def test_a_change_at_the_end_of_a_large_file_is_noticed(tmp_path, ledger):
    file, content = tmp_path / "large", bytes(2**24 + 5)
    with writing_as("this"):
        write_file(file, content)
        if ledger != "whole":
            digest = f"{len(content)}-{hashlib.sha256(content[: 2**24]).hexdigest()[:16]}"
            (tmp_path / LEDGER).write_text(json.dumps(["large", "this", digest]) + "\n")
        claim(file)
        change_last_byte(file)
        with pytest.raises(FileExistsError, match="has been changed since"):
            write_file(file, "new")


@pytest.mark.parametrize(
    "draw",
    [
        lambda file, y: line_plot(file, {"a": ([1], [y])}, xlabel="x", ylabel="y"),
        lambda file, y: heat_map(file, [[y]], columns=[1], rows=[1], xlabel="x", ylabel="y", label="z"),
    ],
    ids=["lines", "heat map"],
)
def test_a_plot_from_python_replaces_only_its_own_numbers(tmp_path, draw):
    picture, numbers = tmp_path / "notes.svg", tmp_path / "notes.csv"
    numbers.write_text(",0,1\nmine,2,3\n")
    with pytest.raises(FileExistsError, match=r"notes\.csv was not written by a plot"):
        draw(picture, 5)
    assert names(tmp_path) == ["notes.csv"] and "mine" in numbers.read_text()
    numbers.unlink()
    for y in (6, 7):
        draw(picture, y)
    (tmp_path / LEDGER).unlink()  # as in a copy
    draw(picture, 8)
    assert numbers.read_text().endswith(",8,\n")
    change_last_byte(numbers)
    with pytest.raises(FileExistsError):
        draw(picture, 9)
