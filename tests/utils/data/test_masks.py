"""Loss masks: from labels, from prompts and completions, and from conversations."""

import json

import numpy as np
import pandas
import pytest
import torch
from corpora import documents, load, train_tokenizer, write_jsonl
from launch import make_recipe, updates, with_data
from zoo import losses, saved, tiny

import longzoo
from longzoo.train.lm import LanguageModelling
from longzoo.utils.data import DataSettings, write_store
from longzoo.utils.data.chat import CHATML
from longzoo.utils.errors import UserError
from longzoo.utils.tokenizer import ByteTokenizer, load_tokenizer

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Wrap the text"},
    {"role": "assistant", "content": "the text, wrappéd"},
    {"role": "user", "content": "again"},
    {"role": "assistant", "content": "no"},
]
TURN = "{{ m.content }}</s>"
MARKED = "<s>{% for m in messages %}[{{ m.role }}]\n{% if m.role == 'assistant' %}{% generation %}" + TURN
MARKED += (
    "{% endgeneration %}{% else %}" + TURN + "{% endif %}{% endfor %}{{ '[assistant]\n' * add_generation_prompt }}"
)


def learned(corpus):
    """Each document's ids, with None where no loss counts."""
    flags = iter(corpus.ignored(0, len(corpus)))
    return [[None if next(flags) else token for token in ids] for ids in documents(corpus)]


def answers(corpus):
    return [bytes(token for token in ids if token not in (None, 256)).decode() for ids in learned(corpus)]


def save(rows, path):
    if path.suffix.startswith(".json"):
        pandas.DataFrame(rows).to_json(path, orient="records", lines=path.suffix == ".jsonl")
    else:
        getattr(pandas.DataFrame(rows), f"to_{path.suffix[1:]}")(path)
    return path


@pytest.mark.parametrize("form", ["json", "jsonl", "csv", "parquet"])
def test_every_kind_in_every_format(tmp_path, form):
    row = {"input_ids": [5, 6, 7, 8, 0], "attention_mask": [1, 1, 1, 1, 0], "labels": [-100, 6, -100, 8, -100]}
    assert learned(load(save([row] * 2, tmp_path / f"a.{form}"))) == [[None, 6, None, 8]] * 2
    pairs = [{"id": 1, "prompt": "Q: é?\n", "completion": "A"}, {"id": 2, "prompt": "ab", "completion": "cd"}]
    assert learned(load(save(pairs, tmp_path / f"b.{form}"))) == [[*[None] * 7, 65, 256], [None, None, 99, 100, 256]]
    chats = load(save([{"prompt": "x", "messages": CHAT}], tmp_path / f"c.{form}"), chat_template="chatml")
    assert answers(chats) == ["the text, wrappéd<|im_end|>\nno<|im_end|>\n"]
    turns = load(save([{"prompt": CHAT[:4], "completion": CHAT[4:]}], tmp_path / f"d.{form}"), chat_template="chatml")
    assert answers(turns) == ["no<|im_end|>\n"] and documents(turns) == documents(chats)


@pytest.mark.parametrize("kind", ["byte-level", "metaspace"])
@pytest.mark.parametrize("marked", [True, False])
def test_a_conversation_has_the_ids_and_the_mask_that_transformers_gives(tmp_path, kind, marked):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(train_tokenizer(tmp_path / "t", kind))
    options = {"chat_template": MARKED, "return_assistant_tokens_mask": True}
    expected = theirs.apply_chat_template(CHAT, return_dict=True, **options)
    theirs.chat_template = (
        MARKED if marked else MARKED.replace("{% generation %}", "").replace("{% endgeneration %}", "")
    )
    theirs.save_pretrained(tmp_path / "t")
    corpus = load(write_jsonl(tmp_path / "a.jsonl", [{"messages": CHAT}]), load_tokenizer(tmp_path / "t"))
    assert documents(corpus) == [expected["input_ids"]]
    assert (~corpus.ignored(0, len(corpus))).tolist() == expected["assistant_masks"]


def test_a_template_that_sets_out_its_last_turn_differently(tmp_path):
    thinking = "{% if loop.last and message.role == 'assistant' %}<think/>{% endif %}{{ message.content }}"
    (file := tmp_path / "t.jinja").write_text(CHATML.replace("{{ message.content }}", thinking))
    shared = [
        {"from": {"user": "human", "assistant": "gpt"}.get(m["role"], "system"), "value": m["content"]} for m in CHAT
    ]
    corpus = load(write_jsonl(tmp_path / "a.jsonl", [{"conversations": shared}]), chat_template=str(file))
    assert answers(corpus) == ["the text, wrappéd<|im_end|>\n<think/>no<|im_end|>\n"]


@pytest.mark.parametrize(
    ("messages", "template", "message"),
    [(CHAT, None, "no chat template"), ([{"role": "user"}], "chatml", "message 1 needs"), (3, "chatml", "a list of")],
)
def test_a_bad_conversation_names_its_line(tmp_path, messages, template, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        load(write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}]), chat_template=template)


def test_a_store_keeps_its_masks_and_only_then_has_version_2(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "p" * n, "completion": "c" * (9 - n)} for n in range(1, 9)])
    plain = write_jsonl(tmp_path / "b.jsonl", [{"text": "p" * n + "c" * (9 - n)} for n in range(1, 9)])
    for source, name, version in ((file, "one", 2), (tmp_path / "one", "two", 2), (plain, "three", 1)):
        write_store(DataSettings(data=(str(source),)), ByteTokenizer(), tmp_path / name)
        assert json.loads((tmp_path / name / "store.json").read_text())["version"] == version
    corpus = load(tmp_path / "two")
    assert learned(corpus) == learned(load(file)) and corpus.fingerprint != load(plain).fingerprint
    assert load(file, loss_masks=False).fingerprint == load(plain).fingerprint
    assert not load(tmp_path / "two", loss_masks=False).has_masks
    whole = corpus.ignored(0, len(corpus))
    assert all(np.array_equal(corpus.ignored(at, 7), whole[at : at + 7]) for at in range(len(corpus) - 7))
    (tmp_path / "two/ignored.bin").write_bytes(bytes((tmp_path / "two/ignored.bin").stat().st_size))
    with pytest.raises(UserError, match="no longer matches"):
        load(tmp_path / "two")


def test_packed_examples_have_the_loss_of_each_alone(tmp_path):
    pairs = [(f"what is {n}{'?' * (n % 7)}", f" it is {n}") for n in range(14)]
    file, model = write_jsonl(tmp_path / "a.jsonl", [{"prompt": p, "completion": c} for p, c in pairs]), tiny("llama")
    nats = np.concatenate([losses(model, [*(p + c).encode(), 256])[len(p) - 1 :] for p, c in pairs])
    flags = dict(
        seq_length=60,
        global_batch_size=len(load(file).pack(61)),
        document_resets=True,
        sample_tokens=0,
        valid_data=file,
    )
    run = longzoo.fit(model, file, learning_rate=0, max_steps=1, output_dir=tmp_path / "run", **flags)
    assert updates(run.folder, "loss")[0][0] == pytest.approx(nats.mean(), rel=1e-5)
    assert (run.metrics[-1]["eval_tokens"], run.metrics[-1]["eval_loss"]) == (
        len(nats),
        pytest.approx(nats.mean(), rel=1e-5),
    )


def test_a_document_longer_than_a_pack_loses_no_target(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "p", "completion": "c" * n} for n in (3, 40, 2, 16, 5)])
    flags = ["--data", file, "--holdout", 0, "--document-resets", "--seq-length", 16, "--global-batch-size", 1]
    recipe = with_data(
        make_recipe(LanguageModelling, ["--model", saved("llama", tmp_path / "m"), "--epochs", 1, *flags])
    )
    targets = torch.cat(
        [recipe.batch(step + 1, range(1)).targets for step in range(recipe.parts.rows.available_steps())]
    )
    assert ((targets == ord("c")).sum(), (targets == 256).sum(), (targets == ord("p")).sum()) == (66, 5, 0)


@pytest.mark.parametrize("packed", [True, False])
def test_training_says_how_many_examples_are_cut(tmp_path, capsys, packed):
    """With the end token they have 5, 17, 18, 40 and 9 tokens. A row holds 17, and the next one starts at its last."""
    file = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "p", "completion": "c" * n} for n in (3, 15, 16, 38, 7)])
    flags = ["--data", file, "--holdout", 0, "--seq-length", 16, *([] if packed else ["--no-document-resets"])]
    with_data(make_recipe(LanguageModelling, ["--model", saved("llama", tmp_path / "m"), *flags]))
    said = "".join(capsys.readouterr())
    assert "2 of 5 examples are cut because they are longer than --seq-length allows (17 tokens)" in said
    assert ("Another 1 are cut where a row ends" in said) != packed
