import json
import os
from html.parser import HTMLParser

import pytest
from run_checks import refusal
from scripted import scripted
from zoo import CAUSAL, saved, tiny

from longzoo import generate, load_model
from longzoo.tools.generate import main
from longzoo.train.papers.d3pm.pages import denoising_page, is_valid_utf8, samples_page
from longzoo.utils.tokenizer import ByteTokenizer

HOSTILE = "</pre><script>alert(1)</script>\x1b[2J\x07"


class Page(HTMLParser):
    """The tags of a page, and the text of each <pre>."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self.inside = [], [], False
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        if tag == "pre":
            self.inside, self.texts = True, [*self.texts, ""]

    def handle_endtag(self, tag):
        self.inside &= tag != "pre"

    def handle_data(self, data):
        if self.inside:
            self.texts[-1] += data


def run(tmp_path, *flags):
    main([*flags, "--output-file", tmp_path / "out.jsonl"])
    return [json.loads(line)["ids"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("kind", CAUSAL)
def test_prompts_of_unequal_length_and_the_empty_one(tmp_path, kind):
    model = tiny(kind)
    flags = ["--prompt", "a", "", "longer", "--seed", 3, "--top-k", 50, "--max-new-tokens", 6, "--ignore-eos"]
    prompts = [b"a", [] if model.predicts_first else [256], b"longer"]
    banned = () if model.predicts_first else range(257, model.vocab_size)
    assert run(tmp_path, "-m", saved(kind, tmp_path), *flags) == generate(
        model, prompts, 6, seed=3, top_k=50, banned_ids=banned
    )


def test_int8(tmp_path):
    flags = [
        "-m",
        saved("llama", tmp_path),
        "--prompt",
        "a",
        "longer",
        "--seed",
        3,
        "--max-new-tokens",
        99,
        "--ignore-eos",
    ]
    expected = generate(load_model(tmp_path, "int8"), [b"a", b"longer"], 99, seed=3)
    assert run(tmp_path, *flags, "--dtype", "int8") == expected != run(tmp_path, *flags)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_a_prompt_file_read_in_slices_equals_the_prompt(tmp_path, encoding, newline):
    text, flags = "naïve line\n" * 30, ["-m", saved("llama", tmp_path), "--seed", 0, "--max-new-tokens", 12]
    (tmp_path / "prompt.txt").write_text(text, encoding=encoding, newline=newline)
    from_file = run(tmp_path, *flags, "--prompt-file", tmp_path / "prompt.txt", "--slice-length", 50)
    assert from_file == run(tmp_path, *flags, "--prompt", text.rstrip("\n"))


def test_random_bytes_stay_text_on_a_terminal_and_padding_is_never_drawn(tmp_path, capsys):
    flags = ["--prompt", HOSTILE, "--temperature", 100, "--seed", 0, "--num-samples", 8, "--max-new-tokens", 100]
    rows = run(tmp_path, "-m", saved("mamba", tmp_path), *flags)
    out = capsys.readouterr().out
    assert "\\x1b[2J\\x07" in out and "\ufffd" in out and "--- 8 of 8 ---" in out
    assert not [c for c in out if c not in "\n\t" and (ord(c) < 32 or 127 <= ord(c) < 160)]
    assert max(map(max, rows)) < 256 and min(map(len, rows)) < 100  # some row met the end token


@pytest.mark.parametrize("chain", ["uniform", "absorbing"])
def test_infilling_and_its_page(tmp_path, capsys, chain):
    flags = ["--prompt", HOSTILE, "--suffix", "<b>", "--max-new-tokens", 9, "--steps", 10, "--stride", 4, "--seed", 0]
    (gap,) = run(tmp_path, "-m", saved("d3pm", tmp_path, chain=chain), *flags, "--html", tmp_path / "page.html")
    out, err = capsys.readouterr()
    assert len(gap) == 9 and out.endswith("<b>\n") and "longer than the 32" in err
    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert page.tags.count("script") == 1 and "b" not in page.tags and len(page.texts) == 4
    assert page.texts[-1] == "\n" + out[:-1]
    assert ("░" * 9 in page.texts[0]) == (chain == "absorbing")


def test_the_output_follows_its_extension(tmp_path):
    flags = ["-m", scripted(tmp_path / "m", "▁p r z </s>"), "--prompt", "p", "pr", "--temperature", 0, "--output-file"]
    for name in ("out.json", "out.txt"):
        main([*flags, tmp_path / name])
    assert [record["ids"] for record in json.loads((tmp_path / "out.json").read_text())] == [[7, 8], [8]]
    assert (tmp_path / "out.txt").read_text() == "rz\nz\n"


def test_pages_escape_everything_and_keep_a_character_whole():
    assert "script" not in Page(samples_page(HOSTILE, [HOSTILE])).tags
    page = denoising_page("", [(1, [[0xC3, 256, 0xFF]]), (0, [[0xC3, 0xA9, 0xFF]])], ByteTokenizer(None), 256)
    assert Page(page).texts == ["\n\ufffd░\ufffd", "\né\ufffd"]


def test_a_sample_may_be_cut_inside_a_character_but_not_broken_within():
    text = "🙂é字a".encode() * 2
    assert all(is_valid_utf8(text[start:stop]) for start in range(20) for stop in range(start, 21))
    assert not any(map(is_valid_utf8, [b"a\x80b", b"\xc3a", b"\x80" * 4, b"a\xff"]))


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        ("mamba", ["--suffix", "x"], "--suffix is for diffusion models"),
        ("mamba", ["--prompt-file", "missing.txt"], "cannot read missing.txt"),
        ("mamba", ["--prompt-file", os.devnull], "holds no text"),
        ("mamba", ["--top-p", 2], "top_p"),
        ("mamba", ["--device", "abacus"], "--device abacus"),
        ("mamba", ["--output-file", "."], "cannot write"),
        ("mamba", ["--output-file", "out.csv"], "--output-file cannot be a .csv file"),
        ("mamba", ["--num-samples", 10**9], "--num-samples must be at least 1 and at most 65,536"),
        ("d3pm", ["--html", "steps.png"], "end its name in .html"),
        ("d3pm", ["--prompt", "x" * 32], "set --max-new-tokens"),
        ("d3pm", ["--steps", 0], "steps must be from 1"),
    ],
)
def test_mistakes_end_in_one_line(tmp_path, capsys, kind, flags, message):
    assert message in refusal(capsys, main, ["-m", saved(kind, tmp_path), *flags])
