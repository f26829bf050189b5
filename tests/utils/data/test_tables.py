import csv
import gzip
import json
import resource
import shutil

import pandas
import pyarrow
import pyarrow.parquet
import pytest
from corpora import documents, write_jsonl
from launch import run_script

from longzoo.utils.data import DataSettings, load_corpus, tables, text
from longzoo.utils.errors import UserError
from longzoo.utils.tokenizer import ByteTokenizer

TEXTS = ['Héllo, "wörld"\n\na, text, b, c', "semi; tab\t bar|", " 42", "x" * 200_000]


def load(path, **flags):
    return documents(load_corpus(DataSettings(data=(str(path),), **flags), ByteTokenizer(None)))


def texts(path, **flags):
    return [bytes(ids).decode() for ids in load(path, **flags)]


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("columns", [["id", "TEXT ", "title"], ["url", "review", "stars"], ["Text"]], ids=str)
def test_a_table_gives_its_text_column(tmp_path, separator, columns):
    rows = [["https://a.example", text, 5] if len(columns) > 1 else [text] for text in TEXTS]
    frame, limit = pandas.DataFrame(rows, columns=columns), csv.field_size_limit()
    frame.to_csv(tmp_path / "a.CSV.gz", sep=separator, index=False, encoding="utf-8-sig", lineterminator="\r\n")
    frame.to_parquet(tmp_path / "a.parquet")
    assert texts(tmp_path / "a.CSV.gz") == texts(tmp_path / "a.parquet") == TEXTS
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Export, May\n\nid,text,n\n1,a,2\n,,\nid,text,n\n2,b,3,,\n", ["a", "b"]),
        ("sep=;\ntext\na, b\n", ["a, b"]),
        ("My title\n\ntext\na\n", ["a"]),
        ('id, text\n1, "a, b"\n2, c\n', ["a, b", "c"]),
        ('id\ttext\n1\t"Yes," he said\n2\t"open\n', ['"Yes," he said', '"open']),
        ("id,review\n1,text\n", ["text"]),
        ("label,review\ntext,Dull.\n", ["Dull."]),
        ("Export, May\nprompt,completion\na,b\n", ["ab"]),
        ("Export;;\n;;\ninstruction;input;output\na;;b\n", ["a\n\nb"]),
        ("All our pages\ncontent,id\na,1\n", ["a"]),
        ("label,review\ntext,\ntext,Dull.\n", ["Dull."]),
        ("Export\ntext\na\n", ["a"]),
        ("word\nrose\ntext\n", ["rose", "text"]),
        ("Exported,May\nid,text\n1,a\n", ["a"]),
        ('Our 5" disks\nid,text\n1,a\n', ["a"]),
        ('\ufeff"id","text"\n1,a\n\ufeff"id","text"\n2,b\n', ["a", "b"]),
        ("Notes, as exported in May\nid,text\n1,a\n", ["a"]),
    ],
)
def test_tables_as_they_are_typed(tmp_path, content, expected):
    (tmp_path / "a.csv").write_text(content)
    assert texts(tmp_path / "a.csv") == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,title,body\n1,a,b\n", "several columns that may be the text; choose one of 'title', 'body' with"),
        ("a.csv", "id,url\n1,a\n", "no column token_ids or input_ids or text; choose one of 'id', 'url'"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "line 4: 3 cells under a header of 2"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3: unexpected end of data"),
        ("a.csv", "1,It was a dark night.\n2,And stormy.\n", "seems to have no header"),
        ("a.csv", "input_ids\n[1 2 3]\n", "line 2: expected a list of whole numbers"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}\n', "line 4: broken JSON .it is cut short"),
        ("a.json", '[\n{"text": "a"}\n{"text": "b"}]', "line 3: broken JSON .unexpected '{'"),
        ("a.json", '[{"text": "a"},\n{"text":\nb}]', "line 3: broken JSON"),
        ("a.json", '[{"text": "a"},\n{"body": "b"}]', "line 2: the field .* is missing; it has 'body'"),
        ("a.json", '{"v": 1, "data": [\n{"text": "a"},\n{"body": "b"}]}', "line 3: the field .* is missing"),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "records under each of 'train', 'test'"),
        ("a.json", '{"body": "a", "tags": [{"text": "b"}]}\n' * 2, "line 1: the field .* is missing"),
        ("a.json", '{"columns": ["body"], "data": [["a"]]}', "line 1: the field .* is missing"),
        ("a.json", '["a"]\n["b"]', "line 2: broken JSON .expected one array"),
        ("a.json", '[\n{"text": "\\ud83d"}]', "line 2: .*surrogate"),
        ("a.json", '[{"text": "a"},\n{"text": "\0"}]', "line 2: a NUL byte"),
        ("a.arrow", "text\na\n", "as an Arrow file"),
        ("a.jsonl", '{"Text": "a", "TEXT": "b"}', "line 1: choose one of the fields 'Text', 'TEXT'"),
        ("a.jsonl", '{"input_ids": [1, 2], "attention_mask": [1]}', "line 1: attention_mask must hold a 0 or 1"),
    ],
)
def test_a_doubtful_table_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load(tmp_path / name)


def test_a_first_column_of_prose_is_still_the_text(tmp_path, capsys):
    pyarrow.parquet.write_table(pyarrow.table({"content": ["a"], "title": ["t"]}), tmp_path / "a.parquet")
    assert texts(tmp_path / "a.parquet") == ["a"]
    assert "from the column 'content'" in capsys.readouterr().err
    assert texts(tmp_path / "a.parquet", text_field="Title") == ["t"]


@pytest.mark.parametrize("block", [7, 1 << 20])
def test_json_in_any_layout(tmp_path, monkeypatch, block):
    monkeypatch.setattr(text, "BLOCK", block)
    monkeypatch.setattr(tables, "BLOCK", block)
    records = [{"ok": True, "score": -1.5e-3, "Text": own} for own in TEXTS[:3]]
    spread = "".join(json.dumps(record, indent=1) for record in records)
    records[0] |= {"score": float("nan"), "hash": 2**64}
    wrapped = {"version": 2, "authors": [{"name": "A"}], "data": records, "tags": ["a"]}
    layouts = [
        json.dumps(own, indent=n) for own in (records, TEXTS[:3], wrapped, {"all": TEXTS[:3]}) for n in (None, 2)
    ]
    for content in (*layouts, spread):
        (tmp_path / "a.json").write_text(content)
        assert texts(tmp_path / "a.json") == TEXTS[:3]


@pytest.mark.parametrize("form", ["json", "jsonl", "csv", "parquet"])
@pytest.mark.parametrize("unlike", [False, True])
def test_padding_is_dropped_and_other_labels_are_reported(tmp_path, capsys, form, unlike):
    rows = {"input_ids": [[5, 6, 999], [999, 0, 8]], "attention_mask": [[1, 1, 0], [0, 1, 1]]}
    frame = pandas.DataFrame(rows | {"labels": [[5, 6, -100], [-100, 7 if unlike else 0, 8]]})
    if form.startswith("json"):
        frame.to_json(tmp_path / f"a.{form}", orient="records", lines=form == "jsonl")
    else:
        getattr(frame, f"to_{form}")(tmp_path / f"a.{form}")
    for _ in ("converted", "cached"):
        assert load(tmp_path) == [[5, 6], [0, 8]]
        assert ("labels are not used" in capsys.readouterr().err) == unlike


def test_a_record_over_the_limit_is_refused_in_every_format(tmp_path, monkeypatch):
    for module in (text, tables):
        monkeypatch.setattr(module, "RECORD_LIMIT", 1000)
        monkeypatch.setattr(module, "BLOCK", 100)
    records = [*[{"text": "a"}] * 9, {"text": "x" * 1500}]
    frame = pandas.DataFrame(records)
    write_jsonl(tmp_path / "a.jsonl", records)
    frame.to_json(tmp_path / "a.json", orient="records")
    frame.to_csv(tmp_path / "a.csv")
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_parquet(tmp_path / "b.parquet", row_group_size=1)
    places = {"a.jsonl": "line 10", "a.json": "line 1", "a.csv": "line 11", "a.parquet": "row 10"}
    for name, place in (places | {"b.parquet": "row group 10"}).items():
        with pytest.raises(UserError, match=f"{name}, {place}: the record is over the limit of 1,000"):
            load(tmp_path / name)


def test_a_line_of_gigabytes_is_refused_under_a_memory_cap(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "') + gzip.compress(b"x" * (1 << 22)) * 1000)

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))

    done = run_script("tools/prepare_data.py", "--data", tmp_path / "a.jsonl.gz", check=False, preexec_fn=cap)
    assert done.returncode == 2 and "line 1: the record is over the limit of 268,435,456" in done.stderr


@pytest.mark.parametrize("form", ["zip", "tar", "gztar", "xztar"])
@pytest.mark.parametrize("name", [None, "corpus"])
def test_an_archive_is_refused_as_one(tmp_path, form, name):
    write_jsonl(tmp_path / "in" / "a.jsonl", [{"text": "a"}])
    path = shutil.make_archive(tmp_path / "a.jsonl", form, tmp_path / "in")
    with pytest.raises(UserError, match=r"archive.*; unpack it") as caught:
        load(shutil.move(path, tmp_path / name) if name else path)
    assert "raw" not in str(caught.value)
