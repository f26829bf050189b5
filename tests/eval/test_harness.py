"""Our adapter against the harness's own for transformers, on local task files."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from run_checks import refusal
from scripted import scripted
from zoo import CAUSAL, losses, saved, tiny

from longzoo.eval import perplexity
from longzoo.eval.harness import main, run_tasks
from longzoo.utils.inference import open_model
from longzoo.utils.tokenizer import tokenizer_of

lm_eval = pytest.importorskip("lm_eval")

QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Paris", "a small dog"], "label": 0},
    {"question": "One, two, three, four,", "choices": ["7", "8", "five"], "label": 2},
    {"question": "Café au", "choices": ["lait", "x"], "label": 1},
]
KINDS = {
    "choose": {"output_type": "multiple_choice", "doc_to_text": "question", "doc_to_choice": "choices"}
    | {"doc_to_target": "label", "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]},
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"}
    | {"metric_list": [{"metric": "bits_per_byte"}, {"metric": "word_perplexity"}]},
    "write": {"output_type": "generate_until", "doc_to_text": "question", "doc_to_target": " {{choices[label]}}"}
    | {"generation_kwargs": {"until": [",", "."], "max_gen_toks": 4}, "metric_list": [{"metric": "exact_match"}]},
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "data.jsonl").write_text("".join(json.dumps(line) + "\n" for line in QUESTIONS))
    data = {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "cache")}
    for name, kind in KINDS.items():
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test", **kind}
        (folder / f"{name}.yaml").write_text(json.dumps(task))
    return folder


def near(value):
    return pytest.approx(value, rel=1e-4) if isinstance(value, float) else value


def answers(adapter, tasks):
    """The harness's scores, and every response in order."""
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=tasks, include_defaults=False)
    output = lm_eval.simple_evaluate(adapter, tasks=list(KINDS), task_manager=manager, bootstrap_iters=0)
    responses = [part[0] for name in KINDS for sample in output["samples"][name] for part in sample["resps"]]
    return output["results"], [value for part in responses for value in (part if isinstance(part, tuple) else [part])]


def assert_equal_to_transformers(source, tasks, **options):
    from lm_eval.models.huggingface import HFLM

    from longzoo.eval.scoring.harness_model import HarnessModel

    theirs = HFLM(source, dtype="float32", device="cpu", batch_size=1, **options)
    scores, responses = answers(HarnessModel(*open_model(source, device="cpu"), batch_size=3, **options), tasks)
    expected_scores, expected = answers(theirs, tasks)
    assert len(expected) == 20 and responses == list(map(near, expected))
    for name in KINDS:
        assert scores[name] == {key: near(value) for key, value in expected_scores[name].items()}
    return theirs, scores


@pytest.mark.parametrize("max_length", [None, 16])
def test_a_byte_llama_scores_as_through_transformers(tmp_path, tasks, max_length):
    assert_equal_to_transformers(saved("llama", tmp_path), tasks, max_length=max_length)


def test_smollm2_has_the_harness_scores_and_perplexity_of_transformers(tmp_path, tasks):
    from transformers import AutoConfig

    name = "HuggingFaceTB/SmolLM2-135M"
    try:
        AutoConfig.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    theirs, scores = assert_equal_to_transformers(name, tasks)
    assert scores["choose"]["acc,none"] == pytest.approx(2 / 3)

    text = "It is a truth universally acknowledged, that a single man in possession of a good fortune — naïve!\n" * 2
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    perplexity.main(
        ["-m", name, "-d", tmp_path / "text.txt", "--slice-length", 32, "--output-file", tmp_path / "o.csv"]
    )
    overall = json.loads((tmp_path / "o.json").read_text())["results"][0]["overall"]
    ids = torch.tensor([[theirs.tokenizer.bos_token_id, *theirs.tokenizer.encode(text)]])
    with torch.no_grad():
        loss = float(theirs.model(ids, labels=ids).loss)
    assert overall["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert overall["bits_per_byte"] == pytest.approx(
        loss * (ids.numel() - 1) / len(text.encode()) / math.log(2), rel=1e-4
    )


@pytest.mark.parametrize("kind", CAUSAL)
def test_every_causal_model_runs_a_task_file(tasks, kind):
    model = tiny(kind)
    tokenizer, texts = tokenizer_of(model), [line["question"].encode() for line in QUESTIONS]
    scores = run_tasks(model, tokenizer, [str(tasks / "roll.yaml")], batch_size=2)
    nats = np.concatenate([losses(model, [tokenizer.eos_id, *text]) for text in texts])
    assert scores["roll"]["bits_per_byte"] == pytest.approx(nats.mean() / math.log(2), rel=1e-5)


def test_a_continuation_may_straddle_slices(monkeypatch):
    from longzoo.eval.scoring.harness_model import HarnessModel

    monkeypatch.setattr("longzoo.eval.scoring.slices.MAX_LOGITS", 3 * 264)
    model = tiny("mamba")
    ((likelihood, _),) = HarnessModel(model, tokenizer_of(model))._loglikelihood_tokens([(None, [1] * 5, [*range(9)])])
    assert likelihood == pytest.approx(-losses(model, [1] * 5 + [*range(9)])[4:].sum(), rel=1e-5)


def test_the_script_prints_and_saves_scores(tmp_path, tasks, capsys):
    flags = ["-m", saved("mamba", tmp_path / "m"), "--include-path", tasks, "--output-file", tmp_path / "out.json"]
    main([*flags, "--tasks", "choose,write", "--num-fewshot", 1, "--limit", 2])
    scores = json.loads((tmp_path / "out.json").read_text())["scores"]
    assert scores["choose"].keys() == {"acc", "acc_stderr", "acc_norm", "acc_norm_stderr"}
    assert f"{scores['choose']['acc']:.4f} ± " in capsys.readouterr().out and scores["write"]["exact_match"] == 0


def test_a_group_is_aggregated(tasks):
    group = {"group": "both", "task": ["choose", "roll"], "aggregate_metric_list": [{"metric": "acc"}]}
    (tasks / "both.yaml").write_text(json.dumps(group))
    model = tiny("llama")
    scores = run_tasks(model, tokenizer_of(model), ["both"], include_path=tasks)
    assert scores.keys() == {"both", "choose", "roll"} and scores["both"]["acc"] == scores["choose"]["acc"]


def test_mistakes_end_in_one_line(tmp_path, tasks, capsys):
    model, task = ["-m", saved("mamba", tmp_path / "m")], ["--tasks", tasks / "choose.yaml"]
    (tmp_path / "bad.yaml").write_text("task: bad\ndataset_path: json\ndataset_kwargs: {data_files: /missing.jsonl}")
    assert "does not exist" in refusal(capsys, main, [*model, "--tasks", "missing.yaml"])
    assert "could not load the task" in refusal(capsys, main, [*model, "--tasks", tmp_path / "bad.yaml"])
    unsafe = json.loads((tasks / "write.yaml").read_text()) | {"unsafe_code": True}
    (tmp_path / "unsafe.yaml").write_text(json.dumps(unsafe))
    assert "would run code" in refusal(capsys, main, [*model, "--tasks", tmp_path / "unsafe.yaml"])
    assert "end its name in .json" in refusal(capsys, main, [*model, *task, "--output-file", tmp_path / "out.csv"])
    assert "takes a JSON object" in refusal(capsys, main, [*model, *task, "--metadata", "[4096]"])
    assert "leaves no context" in refusal(capsys, main, [*model, *task, "--max-length", 3])
    assert "needs a causal model" in refusal(capsys, main, ["-m", saved("d3pm", tmp_path / "d"), *task])


def ask(adapter, kind, *arguments):
    return getattr(adapter, kind)([SimpleNamespace(args=pair) for pair in arguments])


def adapter_of(folder):
    from longzoo.eval.scoring.harness_model import HarnessModel

    return HarnessModel(*open_model(folder, device="cpu"))


@pytest.mark.parametrize(
    ("config", "settings", "expected"),
    [
        ({}, {"until": ["|"]}, "rz"),
        ({}, {"until": ["<|end|>"]}, "r"),
        ({}, {"until": ["r<|end|>z"], "num_beams": 1, "repetition_penalty": 1.0}, ""),
        ({"generation": {"eos_token_id": [2, 3]}}, {"until": []}, "r"),
        ({"eos_token_id": [8]}, {"until": [], "num_beams": 2}, "r"),
    ],
)
def test_generation_stops_at_special_tokens(tmp_path, config, settings, expected):
    adapter = adapter_of(scripted(tmp_path, "▁p r <|end|> z </s>", **config))
    assert ask(adapter, "generate_until", ("p", settings | {"max_gen_toks": 4})) == [expected]


@pytest.mark.parametrize("kind", ["llama", "mamba"])
def test_beams_find_what_transformers_finds(tmp_path, kind):
    from transformers import AutoModelForCausalLM

    from longzoo.models.generation import beam_search

    model, theirs = tiny(kind), AutoModelForCausalLM.from_pretrained(saved(kind, tmp_path))
    for prompt in ([1, 2, 3], [70], [9, 200]):
        end = beam_search(model, prompt, 8, 4, lambda ids: False)[3]
        for ends in ([256], [end]):
            options = dict(
                num_beams=4, max_new_tokens=8, eos_token_id=ends, suppress_tokens=[*model.reserved_ids] or None
            )
            ids = torch.tensor([prompt])
            expected = theirs.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()
            assert beam_search(model, prompt, 8, 4, lambda ids, ends=ends: ids[-1] in ends) == expected


def test_a_choice_is_scored_by_tokens_of_its_own(tmp_path):
    adapter = adapter_of(scripted(tmp_path, "▁p q r"))  # "pq" is one token
    pairs = [("p", "q"), ("p", "qr"), ("p", "z"), ("p", ""), ("", "")]
    expected = [-losses(adapter.model, [1, 9, *ids])[1:].sum() for ids in ([6], [6, 7], [8])] + [-math.inf] * 2
    assert [score for score, _ in ask(adapter, "loglikelihood", *pairs)] == pytest.approx(expected, abs=1e-5)


def test_a_task_that_makes_its_own_data_gets_the_tokenizer_and_metadata(tmp_path):
    (tmp_path / "maker.py").write_text(
        "import datasets, transformers\n"
        "def rows(tokenizer, ids, **_):\n"
        "    text = transformers.AutoTokenizer.from_pretrained(tokenizer).decode(ids)\n"
        "    return {'test': datasets.Dataset.from_list([{'text': text}])}\n"
    )
    task = "task: made\ncustom_dataset: !function maker.rows\ntest_split: test\noutput_type: generate_until\n"
    task += "doc_to_text: p\ndoc_to_target: text\nmetric_list: [{metric: exact_match}]\n"
    (tmp_path / "made.yaml").write_text(task)
    flags = ["-m", scripted(tmp_path / "m", "▁p r z </s>"), "--tasks", tmp_path / "made.yaml"]
    main([*flags, "--metadata", '{"ids": [7, 8]}', "--output-file", tmp_path / "out.json"])
    assert json.loads((tmp_path / "out.json").read_text())["scores"]["made"]["exact_match"] == 1
