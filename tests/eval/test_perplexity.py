import csv
import json
import math

import numpy as np
import pytest
from corpora import write_jsonl
from launch import run_script
from run_checks import refusal
from zoo import CAUSAL, losses, saved, tiny

from longzoo import load_model
from longzoo.eval.perplexity import main
from longzoo.utils.tokenizer import ByteTokenizer, tokenizer_of

TEXTS = ["".join(np.random.default_rng(n).choice(list("abcdef é\n"), n)) for n in (90, 10, 75, 120)]
LONG = [list(text.encode()) for text in TEXTS if len(text) > 10]


@pytest.fixture
def data(tmp_path):
    (tmp_path / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return tmp_path / "texts.jsonl"


def score(tmp_path, *flags):
    main([*map(str, flags), "--output-file", str(tmp_path / "out.csv")])
    return json.loads((tmp_path / "out.json").read_text())


def column(result, key):
    return [line[key] for line in result["scores"]]


@pytest.mark.parametrize("kind", CAUSAL)
def test_truncated_lengths_equal_a_plain_pass_at_each_length(tmp_path, data, kind, capsys):
    model = load_model(saved(kind, tmp_path / "m"))
    report = score(tmp_path, "-m", tmp_path / "m", "-d", data, "--truncate", "--min-tokens", 16, "--max-tokens", 64)
    start = tokenizer_of(model).eos_id
    rows = [np.array([losses(model, [start, *ids[: n - 1]]).mean() for ids in LONG]) for n in (16, 32, 64)]
    assert column(report["results"][0], "loss") == pytest.approx([row.mean() for row in rows], rel=1e-5)
    assert column(report["results"][0], "loss_error") == pytest.approx(
        [row.std(ddof=1) / 3**0.5 for row in rows], rel=1e-3
    )
    assert "left out 1 of 4 documents, which have fewer than 63 tokens" in capsys.readouterr().out


def test_int8_scores_near_float32(tmp_path, data):
    flags = ["-m", saved("llama", tmp_path / "m"), "-d", data, "--dtype"]
    wide, narrow = (score(tmp_path, *flags, dtype)["results"][0]["overall"]["loss"] for dtype in ("float32", "int8"))
    assert 0 < abs(narrow - wide) < 0.01


@pytest.mark.parametrize("flags", [[], ["--min-tokens", 8, "--max-tokens", 8, "--truncate"]])
def test_examples_with_masks_do_not_see_each_other(tmp_path, flags):
    pairs = [(f"is {n}?", " yes" * (1 + n % 3)) for n in range(6)]
    file = write_jsonl(tmp_path / "a.jsonl", [{"prompt": prompt, "completion": answer} for prompt, answer in pairs])
    model, length = load_model(saved("llama", tmp_path / "m")), 8 if flags else None
    nats = np.concatenate([losses(model, [256, *(p + a).encode()][:length])[len(p) :] for p, a in pairs])
    result = score(tmp_path, "-m", tmp_path / "m", "-d", file, *flags)["results"][0]
    line = result["scores"][0] if flags else result["overall"]
    assert (line["tokens"], line["loss"]) == (len(nats), pytest.approx(nats.mean(), rel=1e-5))


def test_a_diffusion_model_is_not_scored_on_prompts_unasked(tmp_path, capsys):
    file = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "ab", "completion": "cd"}])
    flags = ["-m", saved("d3pm", tmp_path / "d"), "-d", file]
    assert "--no-loss-masks" in refusal(capsys, main, flags)
    assert column(score(tmp_path, *flags, "--no-loss-masks")["results"][0], "tokens") == [len("abcd")]


@pytest.mark.parametrize("stride", [5, 256])
def test_sliding_windows_score_every_token_once(tmp_path, data, stride):
    model = load_model(saved("llama", tmp_path / "m"))
    flags = ["--min-tokens", 20, "--max-tokens", 20, "--sliding-window", stride, "--samples", 2]
    (line,) = score(tmp_path, "-m", tmp_path / "m", "-d", data, *flags)["results"][0]["scores"]
    nats = []
    for ids in LONG[:2]:
        first_score = {}
        for start in range(0, len(ids), min(stride, 19)):
            for offset, loss in enumerate(losses(model, [256, *ids[start : start + 19]])):
                first_score.setdefault(start + offset, float(loss))
        nats += first_score.values()
    assert (line["tokens"], line["rows"]) == (len(LONG[0]) + len(LONG[1]), 2)
    assert line["perplexity"] == pytest.approx(math.exp(np.mean(nats)), rel=1e-5)


def test_positions_of_documents_pieces_and_the_stream(tmp_path, data):
    model = load_model(saved("mamba", tmp_path / "m"))
    texts = [list(text.encode()) for text in TEXTS]
    for flags, rows in [
        ([], texts),
        (["--max-tokens", 41], [ids[:40] for ids in LONG]),
        (
            ["--rows", "pieces", "--max-tokens", 41],
            [ids[n - 40 : n] for ids in LONG for n in range(40, len(ids) + 1, 40)],
        ),
        (["--rows", "stream"], [[token for ids in texts for token in (*ids, 256)]]),
    ]:
        result = score(tmp_path, "-m", tmp_path / "m", "--data", data, "--slice-length", 23, *flags)["results"][0]
        nats = [losses(model, [256, *ids]) for ids in rows]
        assert result["overall"]["tokens"] == sum(column(result, "tokens")) == sum(map(len, rows))
        assert result["overall"]["loss"] == pytest.approx(np.concatenate(nats).mean(), rel=1e-5)
        assert result["scores"][1]["loss"] == pytest.approx(
            np.concatenate([row[15:31] for row in nats]).mean(), rel=1e-5
        )


def test_models_and_a_delta_ratio_sweep_share_one_csv_and_plot(tmp_path, data, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models = ["-m", saved("mamba", "=1+1"), "-m", saved("llama", "b,c"), "--delta_ratio", 1, 0.25]
    score(tmp_path, *models, "-d", data, "--truncate", "--min-tokens", 20, "--max-tokens", 60, "--tokens-step", 20)
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["", "20", "40", "60"]
    assert [row[0] for row in rows] == ["'=1+1 delta_ratio=1", "'=1+1 delta_ratio=0.25", "b,c"]
    expected = np.concatenate([losses(tiny("mamba", delta_ratio=0.25), [256, *ids[:59]]) for ids in LONG]).mean()
    assert float(rows[1][3]) == pytest.approx(math.exp(expected), rel=1e-5) and rows[0][3] != rows[1][3]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_token_ids_need_no_tokenizer_and_get_no_second_start_token(tmp_path):
    model = tiny("llama")
    model.tokenizer_files = {}
    model.save_pretrained(tmp_path / "m")
    (tmp_path / "ids.jsonl").write_text(json.dumps({"input_ids": LONG[0]}))
    flags = ["-m", tmp_path / "m", "--tokenized", tmp_path / "ids.jsonl"]
    overall = score(tmp_path, *flags)["results"][0]["overall"]
    assert (
        overall["loss"] == pytest.approx(losses(model, LONG[0]).mean(), rel=1e-5) and overall["bits_per_byte"] is None
    )

    model.tokenizer_files = ByteTokenizer(eos_id=None, bos_id=256).files()
    model.save_pretrained(tmp_path / "m")
    (tmp_path / "ids.jsonl").write_text(json.dumps({"input_ids": [256, *LONG[0]]}))
    overall = score(tmp_path, *flags)["results"][0]["overall"]
    assert overall["loss"] == pytest.approx(losses(model, [256, *LONG[0]]).mean(), rel=1e-5)


def test_a_diffusion_model_gets_a_marked_upper_bound(tmp_path, data, capsys):
    model = load_model("d3pm-demo", seq_length=32)  # its head starts at zero: 8 bits for each masked byte
    model.save_pretrained(tmp_path / "m")
    result = score(tmp_path, "-m", tmp_path / "m", "-d", data, "--steps", 20, 1, "--draws", 64)["results"][0]
    strided, single = result["scores"]
    assert result["upper_bound"] and column(result, "steps") == [20, 1]
    assert strided["bytes"] == len("".join(TEXTS).encode())
    assert single["bits_per_byte"] == pytest.approx(8, rel=1e-6)
    assert 0 < strided["bits_per_byte_error"] < 0.2
    assert strided["bits_per_byte"] == pytest.approx(8, abs=3.5 * strided["bits_per_byte_error"])
    out = capsys.readouterr().out
    assert "(upper bound)" in out and "<= 8.0000 ±" in out


def test_two_ranks_match_one(tmp_path, data):
    models = ["-m", saved("mamba", tmp_path / "m"), saved("d3pm", tmp_path / "d"), "-d", data, "--batch-size", 2]
    for flags in (["--min-tokens", 16, "--max-tokens", 32, "--sliding-window", 9], ["--max-tokens", 120]):
        one = score(tmp_path, *models, *flags)
        run_script("eval/perplexity.py", *models, *flags, "--output-file", tmp_path / "two.csv", ranks=2)
        for ours, expected in zip(
            json.loads((tmp_path / "two.json").read_text())["results"], one["results"], strict=True
        ):
            for line, wanted in zip(ours["scores"], expected["scores"], strict=True):
                assert line == {key: value and pytest.approx(value, rel=1e-4) for key, value in wanted.items()}
    assert "upper bound" in (tmp_path / "two-bounds.csv").read_text()


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        ("mamba", ["--truncate"], "none of the 4 documents"),
        ("mamba", ["--rows", "stream", "--max-tokens", 9000], "shorter than one row"),
        ("mamba", ["--min-tokens", 64, "--max-tokens", 32], "above --max-tokens"),
        ("mamba", ["--steps", 5], "for diffusion models"),
        ("mamba", ["--batch-size", 0], "--batch-size must be at least 1 and at most 65,536"),
        ("mamba", ["--max-tokens", 10**12], "--max-tokens must be at least 2 and at most 268,435,456"),
        ("mamba", ["--max-tokens", 10**8, "--tokens-step", 1], "more than 10,000 lengths"),
        ("mamba", ["--output-file", "scores.xlsx"], "end its name in .csv or .tsv"),
        ("llama", ["--delta-ratio", 0.5], "for Mamba models"),
        ("megabyte-paper", [], "at most 128 tokens"),
        ("d3pm", ["--steps", 1001], "1000 timesteps"),
        ("d3pm", ["-m", "mamba-130m"], "no trained weights"),
    ],
)
def test_mistakes_end_in_one_line(tmp_path, data, capsys, kind, flags, message):
    assert message in refusal(capsys, main, ["-m", saved(kind, tmp_path / "m"), "-d", data, *flags])


@pytest.mark.parametrize(("vocabulary", "message"), [(100, "has only 100"), (5000, "far fewer")])
def test_a_tokenizer_that_does_not_fit_is_refused(tmp_path, data, capsys, vocabulary, message):
    load_model("llama-tiny", vocab_size=vocabulary).save_pretrained(tmp_path / "m")
    assert message in refusal(capsys, main, ["-m", tmp_path / "m", "-d", data, "--tokenizer", "bytes"])
    assert "--tokenizer" in refusal(capsys, main, ["-m", tmp_path / "m", "-d", data])


@pytest.mark.parametrize("taken", ["texts.json", "out.png", "out.csv"])
def test_no_part_of_a_report_replaces_a_users_file(tmp_path, data, capsys, taken):
    (file := tmp_path / taken).write_bytes(data.read_bytes())
    flags = ["-m", saved("llama", tmp_path / "m"), "-d", data, "--output-file", file.with_suffix(".csv")]
    assert taken in refusal(capsys, main, [*map(str, flags)])
    assert file.read_bytes() == data.read_bytes()


def test_a_datasets_test_split_is_scored_and_named(tmp_path, capsys):
    import datasets

    splits = {"train": ["a" * 50], "validation": ["b" * 40], "test": ["c" * 30]}
    rows = {name: datasets.Dataset.from_dict({"text": texts}) for name, texts in splits.items()}
    datasets.DatasetDict(rows).save_to_disk(tmp_path / "set")
    model = saved("llama", tmp_path / "m")
    for flag, split, size in (("--data", "test", 30), ("--valid-data", "validation", 40)):
        report = score(tmp_path, "-m", model, flag, tmp_path / "set")
        assert report["results"][0]["overall"]["bytes"] == size
        assert report["settings"]["scored_data"] == [f"{tmp_path / 'set'} ({split})"]
        assert f"({split})" in capsys.readouterr().out
