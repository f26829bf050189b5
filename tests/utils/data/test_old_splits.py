"""The split rules of stored runs. The fingerprints were recorded with release 360fc40."""

import pytest
from corpora import write_jsonl

from longzoo.utils.data import DataSettings, load_corpora, load_corpus
from longzoo.utils.data.loading import load_mixture
from longzoo.utils.tokenizer import ByteTokenizer

RELEASED = [
    ("end", "a b", "", None, "a11d1346d29c", "53faf7e21765"),
    ("end-with-repeats", "a b", "", None, "a11d1346d29c", "53faf7e21765"),
    ("end", "a b b", "", None, "a11d1346d29c", "53faf7e21765"),
    ("end-with-repeats", "a b b", "", None, "e8033aed7544", "e61300448b6a"),
    ("end", "a a b", "", None, "64e282b60b12", "099b96a6e811"),
    ("end-with-repeats", "a a b", "", None, "64e282b60b12", "099b96a6e811"),
    ("end", "b copy", "", None, "d3815b566ca5", "b4f93e62ecdd"),
    ("end-with-repeats", "b copy", "", None, "d3815b566ca5", "b4f93e62ecdd"),
    ("end", "a b", "b", None, "9757821df28a", "6f1edcb97d95"),
    ("end-with-repeats", "a b", "b", None, "aba594da674a", "6f1edcb97d95"),
    ("end", "a copy", "b", None, "aba594da674a", "6f1edcb97d95"),
    ("end-with-repeats", "a copy", "b", None, "aba594da674a", "6f1edcb97d95"),
    ("end", "a b", "", [1, 3], "58ec66a4453c", "aecdffcaecef"),
    ("end-with-repeats", "a b", "", [1, 3], "58ec66a4453c", "aecdffcaecef"),
    ("end", "a b", "b", [1, 3], "67361c391255", "b05192e06336"),
    ("end-with-repeats", "a b", "b", [1, 3], "67361c391255", "b05192e06336"),
]


@pytest.mark.parametrize(("rule", "data", "valid_data", "weights", "train", "valid"), RELEASED)
def test_a_stored_run_gets_the_same_data(tmp_path, monkeypatch, rule, data, valid_data, weights, train, valid):
    monkeypatch.chdir(tmp_path)
    for name, letter, count in (("a", "a", 50), ("b", "b", 31), ("copy", "b", 31)):
        rows = [{"prompt": f"{letter}{n}", "completion": "y" * (1 + n % 5)} for n in range(count)]
        write_jsonl(tmp_path / name / "rows.jsonl", rows)
    s = DataSettings(data=tuple(data.split()), valid_data=tuple(valid_data.split()), holdout=0.1, split_rule=rule)
    corpora = load_mixture(s, weights, ByteTokenizer()) if weights else load_corpora(s, ByteTokenizer())
    assert [corpus.fingerprint[:12] for corpus in corpora] == [train, valid]
    if valid_data and not weights:
        assert load_corpus(s, ByteTokenizer()).fingerprint[:12] == train
