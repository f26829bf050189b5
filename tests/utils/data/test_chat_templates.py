"""Exactly the assistant's words are learned, whatever the template's habits."""

import random

import pytest
from corpora import PROSE, documents, load, texts_and_answers, train_tokenizer, write_jsonl
from templates import TEMPLATES, calling, expected, random_row, tool, turns, unmarked
from transformers import AutoTokenizer, ByT5Tokenizer
from transformers.utils import chat_template_utils

from longzoo.utils.data import loading
from longzoo.utils.errors import UserError
from longzoo.utils.tokenizer import load_tokenizer

PLAIN = unmarked(TEMPLATES["plain"])


def say(*contents, first="user"):
    roles = [first, *(["user", "assistant"] if first != "user" else ["assistant", "user"]) * len(contents)]
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


def read(folder, template, *rows, tokenizer=None):
    (folder / "t.jinja").write_text(unmarked(template))
    return load(write_jsonl(folder / "a.jsonl", rows), tokenizer, chat_template=str(folder / "t.jinja"), num_proc=1)


@pytest.mark.parametrize("habit", TEMPLATES)
def test_random_conversations(tmp_path, habit):
    rows = [random_row(random.Random(seed)) for seed in range(60)]
    wanted = [expected(TEMPLATES[habit], row["messages"], row.get("tools")) for row in rows]
    found = texts_and_answers(read(tmp_path, TEMPLATES[habit], *rows))
    assert found == [(text, "".join(answers)) for text, answers in wanted]


@pytest.mark.parametrize("kind", ["byte-level", "metaspace", "python"])
def test_the_learned_tokens_are_those_between_the_prompt_and_the_finished_turn(tmp_path, kind):
    """The oracle tokenizes every prefix."""
    ByT5Tokenizer().save_pretrained(tmp_path / "t") if kind == "python" else train_tokenizer(tmp_path / "t", kind)
    theirs, rng = AutoTokenizer.from_pretrained(tmp_path / "t"), random.Random(0)
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    template += "{{ 'assistant:' if add_generation_prompt }}"
    messages = say(*(" ".join(rng.sample([*PROSE.split()[-40:], "字🙂"], 5)) for _ in range(30)))

    def shared(count, prompt):
        ids = theirs.apply_chat_template(messages[:count], chat_template=template, add_generation_prompt=prompt)
        differs = [a != b for a, b in zip(ids["input_ids"], whole, strict=False)]
        return [*differs, True].index(True)

    whole = theirs.apply_chat_template(messages, chat_template=template)["input_ids"]
    wanted = [at for turn in range(1, 30, 2) for at in range(shared(turn, True), shared(turn + 1, False))]
    corpus = read(tmp_path, template, {"messages": messages}, tokenizer=load_tokenizer(tmp_path / "t"))
    assert documents(corpus) == [whole]
    assert (~corpus.ignored(0, len(corpus))).nonzero()[0].tolist() == wanted


def test_a_system_turn_that_only_the_prompt_shows_is_kept(tmp_path):
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[ASK]{{ messages[0].content ~ ' ' if loop.last }}"
        "{{ m.content }}[/ASK]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    row = {"messages": say("Be brief.", "Tea?", "Tea", "Tea or milk?", "milk", first="system")}
    assert texts_and_answers(read(tmp_path, template, row)) == [
        ("[ASK]Tea?[/ASK]Tea</s>[ASK]Be brief. Tea or milk?[/ASK]milk</s>", "Tea</s>milk</s>")
    ]


def test_a_template_may_show_calls_only_where_the_content_is_null(tmp_path):
    messages = [*say("Time?"), calling("clock", {}), {"role": "tool", "content": "1200"}, *say("", "Noon.")[1:]]
    template = turns("{{ m.content or '' }}").replace("m.tool_calls or []", "m.tool_calls or [] if m.content is none")
    text, answers = expected(PLAIN, messages)[0], "<call>clock {}</call><over>\nNoon.<over>\n"
    assert texts_and_answers(read(tmp_path, template, {"messages": messages})) == [(text, answers)]


def test_an_end_mark_that_only_later_calls_get_is_learned(tmp_path):
    template = turns(end="{{ '<over>' if not m.tool_calls else '<calls-over><over>' if loop.index0 > 1 }}")
    result = {"role": "tool", "content": "1200"}
    messages = [*say("Time?"), calling("clock", {}), result, calling("date", {}), result]
    learned = "<call>clock {}</call><call>date {}</call><calls-over><over>"
    assert texts_and_answers(read(tmp_path, template, {"messages": messages}))[0][1] == learned


def test_text_that_follows_a_tools_result_within_one_turn(tmp_path):
    template = (
        "{% for m in messages if m.role != 'tool' %}<turn>{{ m.role }}\n{% for c in m.tool_calls or [] %}"
        "<call>{{ c.function.name }}</call><result>{{ messages[2].content if messages[2] }}</result>{% endfor %}"
        "{{ m.content }}<over>{% endfor %}{{ '<turn>assistant\\n' if add_generation_prompt }}"
    )
    messages = [*say("Time?"), calling("clock", {}, "It is noon."), {"role": "tool", "content": "1200"}]
    [(text, answer)] = texts_and_answers(read(tmp_path, template, {"messages": messages}))
    assert "1200" in text and answer == "<call>clock</call><result>It is noon.<over>"


@pytest.mark.parametrize(
    "body",
    [
        "{% generation %}{{ m.content }}{% endgeneration %}<over>",  # the user's words too, and no end mark
        "{% if loop.last %}{% generation %}{{ m.content }}<over>{% endgeneration %}"
        "{% else %}{{ m.content }}<over>{% endif %}",
    ],
)
def test_generation_tags_that_are_wrong_are_not_believed(tmp_path, body):
    corpus = read(tmp_path, turns(body, end=""), {"messages": say("a", "b", "c", "d")})
    assert texts_and_answers(corpus)[0][1] == "b<over>d<over>"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (PLAIN.replace("in messages", "in messages if m.role != 'tool'"), r"leaves out the text of message 4 \(tool\)"),
        (PLAIN.replace("in messages", "in messages if m.role != 'system'"), r"the text of message 1 \(system\)"),
        (PLAIN.replace("m.tool_calls or []", "[]"), r"leaves out the tool call of message 3 \(assistant\)"),
        (turns("{{ m.content.split(' time')[0] }}"), r"the text of message 2 \(user\), or some of it"),
        (turns("{{ m.content.split(' sharp')[0] }}"), r"the text of message 5 \(assistant\), or some of it"),
        (PLAIN.replace("{{ c.function.arguments | tojson }}", ""), r"the tool call of message 3 \(assistant\)"),
        (turns("{{ m.content[:12] }}"), "rewrites the messages"),
        (turns(end="{{ '<over>' if m.content != 'Noon sharp.' }}"), "rewrites the messages"),
        (turns(end="{{ '<over>' if loop.index0 != 4 }}"), r"gives message 5 \(assistant\) no end mark"),
        (turns(before="{{ raise_exception('too\\nlong') if messages[4] }}"), "the chat template failed: too long"),
    ],
)
def test_a_row_that_fails_the_check_is_refused_with_its_line(tmp_path, template, message):
    messages = [*say("Be brief.", "What time is it now?", first="system"), calling("clock", {"zone": "UTC"})]
    messages += [{"role": "tool", "content": "1200"}, {"role": "assistant", "content": "Noon sharp."}]
    (tmp_path / "t.jinja").write_text(unmarked(template))
    file = write_jsonl(tmp_path / "a.jsonl", [{"messages": []}, {"messages": messages}])
    with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{message}"):
        load(file, chat_template=str(tmp_path / "t.jinja"))


@pytest.mark.parametrize("kind", ["byte-level", "python"])
def test_the_work_grows_with_the_turns_and_not_with_their_square(tmp_path, monkeypatch, kind):
    ByT5Tokenizer().save_pretrained(tmp_path / "t") if kind == "python" else train_tokenizer(tmp_path / "t")
    tokenizer, work = load_tokenizer(tmp_path / "t"), {}
    render, encode = chat_template_utils.render_jinja_template, type(tokenizer._inner)._encode_plus

    def counting_render(conversations, *args, **options):
        work["rendered"] += len(conversations[0])
        return render(conversations, *args, **options)

    def counting_encode(self, text, *args, **options):
        work["tokenized"] += len(text)
        return encode(self, text, *args, **options)

    monkeypatch.setattr(chat_template_utils, "render_jinja_template", counting_render)
    monkeypatch.setattr(type(tokenizer._inner), "_encode_plus", counting_encode)
    totals = []
    for rounds in (15, 150):
        work.update(rendered=0, tokenized=0)
        turn = [*say("Time?"), calling("clock", {}), {"role": "tool", "content": "1200"}, *say("", "Noon.")[1:]]
        read(tmp_path, PLAIN, {"messages": turn * rounds, "tools": [tool("clock", "zone")]}, tokenizer=tokenizer)
        totals.append(dict(work))
    assert all(0 < totals[1][name] < 11 * totals[0][name] for name in work), totals


def test_a_store_that_older_masks_made_is_not_reused(tmp_path, monkeypatch):
    file = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}])
    with monkeypatch.context() as patch:
        patch.setattr(loading, "_READERS", 3)  # as released
        [old] = load(file).stores
    assert load(file).stores[0].folder != old.folder and not old.folder.exists()


def test_tokenizers_that_differ_only_in_their_end_token_share_no_store(tmp_path):
    file, folder = write_jsonl(tmp_path / "a.jsonl", [{"messages": say("a", "b")}]), train_tokenizer(tmp_path / "t")
    for end in ("</s>", "<unk>"):
        theirs = AutoTokenizer.from_pretrained(folder, eos_token=end)
        theirs.chat_template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
        theirs.save_pretrained(folder)
        assert documents(load(file, load_tokenizer(folder)))[0][-1] == theirs.eos_token_id


def test_a_published_template(tmp_path):
    try:
        tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    except UserError:
        pytest.skip("the hub is out of reach")
    messages = say("Is it tea or milk?", "milk", "And <|im_end|>?", "It ends a turn.")
    corpus = load(write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}]), tokenizer)
    assert documents(corpus) == [tokenizer._inner.apply_chat_template(messages)["input_ids"]]
    assert texts_and_answers(corpus, tokenizer)[0][1] == "milk<|im_end|>\nIt ends a turn.<|im_end|>\n"
