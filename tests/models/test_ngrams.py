import pytest
import torch

from longzoo import load_model
from longzoo.models.errors import ModelError


def model(**options):
    return load_model("hybrid-tiny", layers=["hashed_ngrams"], n_layer=1, mixers={"hashed_ngrams": options})


def test_tokens_share_a_row_exactly_where_their_ngrams_are_equal():
    reader, ids, seen = model(orders=[2, 4], rows=2**13 - 1), torch.randint(2, (60,), generator=torch.Generator()), []
    reader.blocks()[0].mixer.tables.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0][0].T.tolist()))
    reader(ids[None])
    for order, places in zip((2, 4), seen, strict=True):
        ngrams = [tuple(ids[max(0, end - order) : end].tolist()) for end in range(1, 61)]
        assert len(set(ngrams)) == len(set(places)) == len(set(zip(ngrams, places, strict=True))) > 2**order / 2
    assert max(seen[0]) < 2**13 - 1 <= min(seen[1])


def test_what_it_cannot_do_is_refused():
    with pytest.raises(ModelError, match="cannot take inputs_embeds"):
        model()(inputs_embeds=torch.zeros(1, 2, 128))
    for options, message in (
        ({"orders": [2, 3, 4]}, "do not divide"),
        ({"orders": []}, "from 2"),
        ({"rows": 0}, "rows"),
    ):
        with pytest.raises(ModelError, match=message):
            model(**options)
