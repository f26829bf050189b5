"""However a conversation is stored, the template sees the same one."""

import json

import datasets
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from corpora import documents, load, texts_and_answers, train_tokenizer, write_jsonl, write_repository
from templates import TEMPLATES, calling, expected, tool, turns, unmarked

from longzoo.utils.errors import UserError
from longzoo.utils.tokenizer import load_tokenizer

PLAIN = TEMPLATES["plain"]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def shared(*pairs):
    return [{"from": who, "value": words} for who, words in pairs]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


ASKED, RESULT, ANSWER = turn("user", "Tide?"), turn("tool", '{"at": 6}'), turn("assistant", "Six.")
CLEAN = [turn("system", "Be brief."), ASKED, calling("tide", {"port": "Oban"}), RESULT, ANSWER]
TOOL, CALL = tool("tide", "port"), {"name": "tide", "arguments": {"port": "Oban"}}


@pytest.fixture
def read(tmp_path):
    def read(source, template=PLAIN, **flags):
        (tmp_path / "t.jinja").write_text(unmarked(template))
        source = write_jsonl(tmp_path / "a.jsonl", source) if isinstance(source, list) else source
        return texts_and_answers(load(source, chat_template=str(tmp_path / "t.jinja"), num_proc=1, **flags))

    return read


def wanted(messages, tools=None):
    text, answers = expected(PLAIN, messages, tools)
    return text, "".join(answers)


def with_call(**fields):
    return {"messages": [*CLEAN[:2], {"role": "assistant", **fields}, *CLEAN[3:]], "tools": [TOOL]}


SPELLINGS = {
    "roles in any case": {"Messages": [own | {"role": f" {own['role'].upper()}"} for own in CLEAN], "Tools": [TOOL]},
    "ShareGPT": {
        "system": "Be brief.",
        "tools": json.dumps([TOOL["function"]]),
        "conversations": shared(
            ("Human", "Tide?"), ("function_call", json.dumps(CALL)), ("observation", '{"at": 6}'), ("GPT", "Six.")
        ),
    },
    "a system column that repeats the turn": {"system": "Be brief.", "messages": CLEAN, "tools": [TOOL]},
    "a system column that repeats a turn in parts": {
        "system": "Be brief.\n",
        "messages": [turn("system", parts("Be ", "brief.")), *CLEAN[1:]],
        "tools": [TOOL],
    },
    "OpenAI's older list of tools": {"messages": CLEAN, "functions": [TOOL["function"]]},
    "a JSON string": {"messages": json.dumps(CLEAN, indent=1), "tools": json.dumps([TOOL])},
    "Python's notation": {"messages": repr(CLEAN), "tools": repr([TOOL])},
    "a JSON string for each": {"messages": [json.dumps(own) for own in CLEAN], "tools": [json.dumps(TOOL)]},
    "a list for each key": {
        "messages": {key: [own.get(key) for own in CLEAN] for key in ("role", "content", "tool_calls")},
        "tools": TOOL,
    },
    "arguments in a string": with_call(tool_calls=[{"function": CALL | {"arguments": '{"port":"Oban"}'}}]),
    "a flat call": with_call(content=None, tool_calls=[CALL]),
    "calls in a string": with_call(tool_calls=json.dumps([CALL])),
    "OpenAI's older key": with_call(function_call=CALL),
    "a result that is an object": {"messages": [*CLEAN[:3], turn("tool", {"at": 6}), ANSWER], "tools": [TOOL]},
    "parts": {"messages": [*CLEAN[:4], turn("assistant", parts("Si", "x."), tool_calls=[])], "tools": [TOOL]},
    "bare parts": {
        "messages": [CLEAN[0], turn("user", ["Ti", {"text": "de"}, {"type": "text", "content": "?"}]), *CLEAN[2:]],
        "tools": [TOOL],
    },
    "padding": {
        "messages": [{"name": None, "tool_calls": None, "weight": float("nan")} | own for own in CLEAN],
        "tools": [TOOL | {"strict": None}],
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_reads_like_the_clean_one(read, spelling):
    assert read([SPELLINGS[spelling]]) == [wanted(CLEAN, [TOOL])]


@pytest.mark.parametrize("form", ["parquet", "feather", "stream", "repository", "saved", "exported", "csv", "json"])
def test_rows_with_unlike_keys_in_every_container(tmp_path, read, form):
    other = [ASKED, calling("mix", {"paint": "red", "day": "2024-05-01"}), turn("tool", "done"), ANSWER]
    rows = [{"messages": CLEAN, "tools": [TOOL]}, {"messages": other, "tools": [tool("mix", "paint")]}]
    rows.append({"messages": [ASKED, ANSWER], "tools": None})
    table, path = pyarrow.Table.from_pylist(rows), tmp_path / f"a.{form}"
    if form == "parquet":
        pyarrow.parquet.write_table(table, path)
    elif form == "feather":
        pyarrow.feather.write_feather(table, path, chunksize=2)
    elif form == "stream":
        with pyarrow.ipc.new_stream(path := tmp_path / "a.arrow", table.schema) as writer:
            writer.write_table(table)
    elif form == "repository":
        write_repository(path, rows)
    elif form in ("saved", "exported"):
        features = datasets.Features({name: datasets.List(datasets.Json()) for name in rows[0]})
        dataset = datasets.Dataset.from_list(rows, features)
        dataset.save_to_disk(path) if form == "saved" else dataset.to_parquet(path := tmp_path / "a.parquet")
    elif form == "csv":
        pandas.DataFrame(rows).to_csv(path)
    else:
        path.write_text(json.dumps({"conversations": rows}))
    assert read(path) == [wanted(row["messages"], row["tools"]) for row in rows]


@pytest.mark.parametrize("result", [{"type": "video", "text": "Rain", "at": 6}, [{"text": "a"}], ["a", "b"], [], 0])
def test_a_result_that_resembles_parts_is_kept_whole(read, result):
    assert read([{"messages": [*CLEAN[:3], turn("tool", result)]}]) == [
        wanted([*CLEAN[:3], turn("tool", json.dumps(result))])
    ]


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
def test_a_named_field_may_hold_a_conversation_in_a_string(tmp_path, read, form):
    frame, file = pandas.DataFrame([{"system": "Be brief.", "chat": json.dumps(CLEAN[1:])}]), tmp_path / f"b.{form}"
    frame["text"] = frame["chat"]
    frame.to_json(file, orient="records", lines=True) if form == "jsonl" else getattr(frame, f"to_{form}")(file)
    assert read(file, text_field="chat") == [wanted(CLEAN)]
    assert read(file, text_field="text")[0][0] == json.dumps(CLEAN[1:]) + "<eos>"


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("chats", [[CLEAN], [CLEAN, [ASKED, ANSWER]]])
def test_a_file_may_hold_bare_lists_of_messages(tmp_path, read, chats, indent):
    (file := tmp_path / "b.jsonl").write_text("".join(json.dumps(own, indent=indent) + "\n" for own in chats))
    assert read(file) == [wanted(own) for own in chats]


def test_a_date_in_a_datasets_arguments_stays_text(tmp_path, read):
    messages = [calling("book", {"day": "2024-05-01", "at": "2024-05-01T09:30:00"})]
    assert read(write_repository(tmp_path / "copy", [{"messages": messages}])) == [wanted(messages)]


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("{{ m.content }}", "ab"),
        ("{{ m.content if m.content is string else m.content | map(attribute='text') | join(' / ') }}", "a / b"),
        ("{% for part in m.content %}({{ part.text }}){% endfor %}", "(a)(b)"),
        ("{{ m.content[0].text }}", "ab"),
    ],
)
def test_parts_reach_a_template_that_knows_them(read, body, text):
    [(found, answer)] = read(
        [{"messages": [turn("user", "Spell it."), turn("assistant", parts("a", "b"))]}], turns(body)
    )
    assert "Spell it." in found and answer == f"{text}<over>\n"


@pytest.mark.parametrize(
    "shown",
    [
        "c.function.arguments",
        "'' + c.function.arguments",
        "c.function.arguments | tojson if c.id | length == 9 else 1 / 0",
    ],
)
def test_a_call_takes_the_form_that_the_template_needs(read, shown):
    assert read([{"messages": CLEAN}], PLAIN.replace("c.function.arguments | tojson", shown)) == [wanted(CLEAN)]


def test_chatml_shows_tools_calls_and_reasoning(tmp_path):
    messages = [*CLEAN[:4], turn("assistant", [{"type": "thinking", "thinking": "Read it."}, *parts("Six.")])]
    file = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages, "tools": [TOOL]}])
    [(text, answer)] = texts_and_answers(load(file, chat_template="chatml"))
    assert json.dumps(TOOL) in text and '<|im_start|>tool\n{"at": 6}<|im_end|>' in text
    call = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"
    assert answer == f"{call}<|im_end|>\n<think>\nRead it.\n</think>\nSix.<|im_end|>\n"


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
def test_instructions(tmp_path, read, form):
    rows = [
        {"instruction": "Add.", "input": "2, 2", "output": "4", "system": "", "history": []},
        {"instruction": "Again.", "input": "", "output": "5", "system": "Be brief.", "history": [["Hi", "Hello"]]},
    ]
    frame, path = pandas.DataFrame(rows), tmp_path / f"b.{form}"
    write_jsonl(path, rows) if form == "jsonl" else getattr(frame, f"to_{form}")(path)
    second = [CLEAN[0], turn("user", "Hi"), turn("assistant", "Hello"), turn("user", "Again."), turn("assistant", "5")]
    assert read(path) == [wanted([turn("user", "Add.\n\n2, 2"), turn("assistant", "4")]), wanted(second)]


def test_examples_without_a_template_are_plain_text(tmp_path):
    rows = [
        {"instruction": "Add.", "context": "2, 2", "response": 4},
        {"system": "Add.", "prompt": "1+1=", "completion": "2"},
    ]
    assert texts_and_answers(load(write_jsonl(tmp_path / "a.jsonl", rows))) == [
        ("Add.\n\n2, 2\n\n4<eos>", "4<eos>"),
        ("Add.\n\n1+1=2<eos>", "2<eos>"),
    ]


def test_a_prompt_of_messages_may_have_a_completion_of_text(read):
    [(text, answer)] = read([{"prompt": [ASKED, turn("assistant", "Ten."), ASKED], "completion": "Six."}])
    assert "Ten." in text and answer == "Six.<over>\n"


@pytest.mark.parametrize(
    "mark",
    [{"weight": zero} for zero in (0, 0.0, "0")]
    + [{key: no} for key in ("label", "train", "training", "loss") for no in (False, "False")],
    ids=str,
)
def test_a_marked_turn_is_shown_but_not_learned(read, mark):
    messages = [ASKED, turn("assistant", "Ten."), ASKED, ANSWER]
    row = {"messages": [ASKED, messages[1] | mark, ASKED, ANSWER | {"weight": 1}]}
    assert read([row]) == [(wanted(messages)[0], "Six.<over>\n")]


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
def test_a_row_with_a_false_label_is_left_out(tmp_path, capsys, form):
    rows = [{"prompt": "Sky? ", "completion": word, "label": word == "blue"} for word in ("green", "blue", "red")]
    path = tmp_path / f"a.{form}"
    write_jsonl(path, rows) if form == "jsonl" else getattr(pandas.DataFrame(rows), f"to_{form}")(path)
    assert texts_and_answers(load(path)) == [("Sky? blue<eos>", "blue<eos>")]
    assert "false label" in capsys.readouterr().err
    assert load(path, loss_masks=False).document_count == 3


def test_the_label_of_a_text_is_no_mark(tmp_path):
    assert load(write_jsonl(tmp_path / "a.jsonl", [{"text": "Dull.", "label": False}] * 2)).document_count == 2


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks"])
def test_masks_beside_ids(tmp_path, form, name):
    row = {"input_ids": [0, *b"abcd"], "attention_mask": [0, 1, 1, 1, 1], name: [0, 0, 0, 1, 1]}
    rows, path = [row | {"labels": row["input_ids"]}, row | {"labels": [0, *b"abc", -100]}], tmp_path / f"a.{form}"
    write_jsonl(path, rows) if form == "jsonl" else getattr(pandas.DataFrame(rows), f"to_{form}")(path)
    assert texts_and_answers(load(path)) == [("abcd", "cd"), ("abcd", "c")]


@pytest.mark.parametrize("row", [{"prompt": "<s>the", "completion": " text</s>"}, {"text": "<s>the text</s>"}])
def test_a_start_or_end_token_that_a_record_spells_is_not_doubled(tmp_path, row):
    tokenizer = load_tokenizer(train_tokenizer(tmp_path / "t", "metaspace"))
    assert documents(load(write_jsonl(tmp_path / "a.jsonl", [row]), tokenizer)) == [tokenizer.encode("<s>the text</s>")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": json.dumps(CLEAN)[:-9]}, "the conversation is not valid JSON"),
        ({"messages": [ASKED, calling("tide", "{port")]}, "message 2 has tool arguments that are not valid JSON"),
        ({"conversations": shared(("human", "a"), ("function_call", "tide()"))}, "message 2 has a tool call that is"),
        ({"conversations": shared(("Ann", "a"), ("Bob", "b"))}, "the role 'Ann' is unknown"),
        ({"messages": [turn("user", [{"type": "image_url", "image_url": {}}])]}, "a part of type 'image_url'"),
        ({"messages": [ASKED, ANSWER | {"weight": 0.5}]}, "message 2 has the weight 0.5"),
        ({"messages": CLEAN, "tools": "tide"}, "the tools are not valid JSON"),
        ({"prompt": "a", "completion": "b", "label": 0}, "a label of 0 may mark a bad answer or name a class"),
        ({"input_ids": [1, 2], "completion_mask": [1]}, "completion_mask must hold a 0 or 1 for each of the 2 ids"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "the history must be a list of pairs"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_line(read, row, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 1: .*{message}"):
        read([row])
