"""A stand-in model that answers retrieval tasks by reading the bytes of its prompt, as a person would."""

import re
from collections import Counter

import torch

from longzoo.models.base import LanguageModel, Output


def solve(text):
    """(where the answer starts, the answer) if `text` holds a question whose facts it also holds."""
    if asked := re.search(rb"\|What was it\? Passkey:", text):
        found = re.search(rb"\|Passkey:(.{7,10})\|", text[: asked.start()], re.DOTALL)
        return found and (asked.end(), found[1])
    if asked := re.search(rb"What is the passkey\? The passkey is", text):
        found = re.search(rb"passkey is( \d+)\.", text[: asked.start()])
        return found and (asked.end(), found[1] + b". More")
    if asked := re.search(rb"numbers of ([A-Z]{5}) and ([A-Z]{5})\? They are", text):
        numbers = dict(re.findall(rb"number of ([A-Z]{5}) is (\d{6})\.", text))
        return len(numbers) == 6 and (asked.end(), b" %s %s" % (numbers[asked[1]], numbers[asked[2]]))
    if asked := re.search(rb"names hold (\d{8})\? They are", text):
        values = {}
        for name, source in re.findall(rb"Let ([A-Z]{5}) = (\w+)\.", text):
            values[name] = source if source.isdigit() else values.get(source)
        return len(values) == 6 and (asked.end(), b"".join(b" " + n for n, v in values.items() if v == asked[1]))
    if asked := re.search(rb"\|Leaving out the dots.*They are", text):
        common = Counter(re.findall(rb" [a-z]{5}", text[: asked.start()])).most_common(3)
        return asked.end(), b"".join(word for word, _ in common)
    return None


class Oracle(LanguageModel):
    """It sees the last `reach` tokens, and gets the answer's token number `slip` wrong."""

    def __init__(self, reach=10**9, slip=None):
        super().__init__(None)
        self.reach, self.slip, self.vocab_size = reach, slip, 257
        self.anchor = torch.nn.Parameter(torch.zeros(1))

    def forward(self, input_ids, state=None, *, mask=None, last_only=False):
        logits, texts = torch.zeros(*input_ids.shape, 257), list(state or [b""] * len(input_ids))
        logits[..., 256] = 0.5
        for row, ids in enumerate(input_ids.tolist()):
            for at, token in enumerate(ids):
                if mask is None or mask[row, at]:
                    texts[row] += bytes([token % 256])
                if (not last_only or at == len(ids) - 1) and (solved := solve(seen := texts[row][-self.reach :])):
                    index = len(seen) - solved[0]
                    if index < len(solved[1]) and index != self.slip:
                        logits[row, at, solved[1][index]] = 1
        return Output(logits[:, -1:] if last_only else logits, texts)
