import json

import numpy as np
import pytest
import zoo
from corpora import PROSE, train_tokenizer
from oracle import Oracle
from run_checks import refusal

from longzoo.eval import passkey, ruler
from longzoo.eval.tasks.answers import mark_answers
from longzoo.eval.tasks.haystack import Example
from longzoo.eval.tasks.needles import RULER_TASKS
from longzoo.eval.tasks.prose import FILLER, QUESTION, write_prompt
from longzoo.models.generation import generate
from longzoo.utils.data import DataSettings, load_corpus
from longzoo.utils.tokenizer import ByteTokenizer, load_tokenizer

BYTES = ByteTokenizer()


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    file = tmp_path_factory.mktemp("text") / "prose.txt"
    file.write_text(PROSE.replace("|", "/"), encoding="utf-8")
    return str(file)


@pytest.fixture(scope="module")
def corpus(text):
    return load_corpus(DataSettings(data=(text,)), BYTES)


@pytest.fixture(scope="module")
def ramba(tmp_path_factory):
    return zoo.saved("ramba", tmp_path_factory.mktemp("ramba"))


@pytest.mark.parametrize("form", ["ids", "text"])
def test_a_reader_finds_the_key_exactly_where_it_is_in_reach(corpus, form):
    def hits(model):
        source = corpus if form == "ids" else None
        return [passkey.measure(model, BYTES, source, 1000, d, 3, slice_length=300).hits for d in (0, 0.4, 0.7, 1)]

    assert hits(Oracle()) == [3, 3, 3, 3]
    assert hits(Oracle(reach=450)) == [0, 0, 3, 3]


def test_one_wrong_token_is_a_miss_although_the_last_is_right(corpus):
    for slip, last in ((0, 4), (5, 4), (9, 0)):
        cell = passkey.measure(Oracle(slip=slip), BYTES, corpus, 200, 0.5, 4, batch_size=3)
        assert (cell.hits, cell.last_token_hits) == (0, last)
    assert passkey.measure(Oracle(slip=1), BYTES, None, 400, 0.5, 2).hits == 0


@pytest.mark.parametrize("task", RULER_TASKS)
def test_a_reader_solves_rulers_tasks(corpus, task):
    assert ruler.measure(Oracle(), BYTES, corpus, task, 600, 6).hits == 6
    assert ruler.measure(Oracle(slip=3), BYTES, corpus, task, 600, 2).hits == (2 if task == "variable-tracking" else 0)
    assert ruler.measure(Oracle(slip=14), BYTES, corpus, task, 600, 2).hits == (2 if task in RULER_TASKS[:2] else 0)


@pytest.mark.parametrize("kind", zoo.CAUSAL)
def test_teacher_forcing_marks_what_greedy_decoding_gives(kind):
    model, prompt = zoo.tiny(kind), list(b"Some words, enough for several chunks and slices.")
    greedy = generate(model, [prompt], 5, temperature=0)[0]
    rows = [prompt + greedy, [*prompt, *greedy[:-1], (greedy[-1] + 1) % 256]]
    examples = [Example(np.array(row), len(prompt), slice(len(prompt), len(row))) for row in rows]
    for tail in (0, 20):
        right, wrong = mark_answers(model, examples, 16, tail)
        assert (right.exact, wrong.exact, wrong.last) == (1, 0, 0)
        assert right.loss == pytest.approx(zoo.losses(model, rows[0])[-5:].mean(), abs=1e-4)


def test_the_text_form_has_whole_sentences_fresh_keys_and_the_answers_own_tokens(tmp_path):
    tokenizer, rng = load_tokenizer(train_tokenizer(tmp_path)), np.random.default_rng(0)
    prompts = [write_prompt(tokenizer, 600, depth, rng) for depth in (0, 0.33, 1)]
    assert len({prompt.key for prompt in prompts}) == 3
    for prompt in prompts:
        _, before, fact, after, question = (text := tokenizer.decode(prompt.ids)).split("\n")
        assert 570 < len(prompt.ids) <= 600
        assert (fact.count(prompt.key), question) == (2, QUESTION)
        assert {f"{sentence.strip()}." for sentence in (before + after).split(".")[:-1]} == set(FILLER)
        answer = tokenizer.encode(f"{text} {prompt.key}")[len(prompt.ids) :]
        assert (len(answer), tokenizer.decode(answer)) == (prompt.answer_length, f" {prompt.key}")
    assert len(write_prompt(BYTES, 500_000, 0.5, rng).ids) > 499_900


def test_passkey_writes_a_grid_and_a_heat_map(ramba, text, tmp_path):
    flags = ["--lengths", "200", "100", "--depths", "0", "1", "--trials", "2", "--offload-dir", tmp_path / "spill"]
    passkey.main(["--model", ramba, "--data", text, "--output-dir", tmp_path, *flags])
    cells = json.loads((tmp_path / "passkey.json").read_text())["cells"]
    assert [(c["length"], c["depth"], c["exact_match"]) for c in cells] == [
        (length, depth, 0) for length in (100, 200) for depth in (0, 1)
    ]
    assert (tmp_path / "passkey.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "spill").is_dir()


def test_longmambas_command_line_runs(tmp_path):
    flags = ["--max_tokens", "700", "--interval", "300", "--num_tests", "1", "--cache_dir", tmp_path]
    passkey.main(["--base_model", zoo.saved("mamba", tmp_path / "mamba"), "--output-dir", tmp_path, *flags])
    results = json.loads((tmp_path / "passkey.json").read_text())
    assert results["form"] == "text"
    assert [(c["length"], c["depth"]) for c in results["cells"]] == [(n, d / 10) for n in (300, 600) for d in range(11)]


def test_ruler_reports_each_task(ramba, text, tmp_path):
    ruler.main(["--model", ramba, "--data", text, "--lengths", "500", "--trials", "1", "--output-dir", tmp_path])
    assert [cell["task"] for cell in json.loads((tmp_path / "ruler.json").read_text())["cells"]] == list(RULER_TASKS)
    assert (tmp_path / "ruler.png").is_file()


@pytest.mark.parametrize(
    ("script", "flags", "cause"),
    [
        (passkey, "--lengths 40", "cannot fit in a row of 40"),
        (passkey, "--lengths 10000000000", "--lengths must be from 1"),
        (passkey, "--depths 50", "--depths are shares"),
        (passkey, "--trials 0", "--trials must be at least 1 and at most"),
        (passkey, "--max-tokens 100", "--interval 2000 makes 0 lengths"),
        (passkey, "--form text", "writes its own filler"),
        (ruler, "--lengths 150 --task-id 3", "too short"),
        (ruler, "--task-id 4", "--task-id"),
    ],
)
def test_a_mistake_is_named(script, flags, cause, ramba, text, tmp_path, capsys):
    argv = ["--model", ramba, "--data", text, "--output-dir", tmp_path, *flags.split()]
    assert cause in refusal(capsys, script.main, argv)


@pytest.mark.parametrize(("kind", "cause"), [("d3pm", "causal models"), ("megabyte-paper", "reads at most 127")])
def test_a_model_that_cannot_do_the_task_is_refused(kind, cause, tmp_path, capsys):
    assert cause in refusal(capsys, passkey.main, ["--model", zoo.saved(kind, tmp_path)])
