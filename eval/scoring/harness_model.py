"""A causal model as lm-evaluation-harness sees it. Importing this module needs the `eval` extra."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from ...models.base import LanguageModel
from ...models.generation import stream
from ...utils.errors import UserError
from ...utils.inference import banned_ids, start_id
from ...utils.tokenizer import Tokenizer
from .rows import Ids, Row, predict

T = TypeVar("T")
Pair = tuple[list[int], list[int]]  # context, continuation


class HarnessModel(TemplateLM):  # type: ignore[misc]
    """Contexts are cut to `max_length`: by default the model's own limit, and none for a recurrent model."""

    def __init__(
        self, model: LanguageModel, tokenizer: Tokenizer, batch_size: int = 8, max_length: int | None = None
    ) -> None:
        super().__init__()
        if not model.causal:
            raise UserError(f"the harness needs a causal model; eval/perplexity.py gives the bound of {model.family}")
        for name, value in [("--batch-size", batch_size), ("--max-length", max_length)]:
            if value is not None and value < 1:
                raise UserError(f"{name} must be at least 1, not {value}")
        self.model, self.codec, self.batch_size = model, tokenizer, batch_size
        self.max_length = max_length or model.max_length or getattr(model.config, "max_position_embeddings", None)
        self.cut_requests = 0  # how many lost the start of their context

    @property
    def eot_token_id(self) -> int | None:
        return self.codec.eos_id

    @property
    def prefix_token_id(self) -> int:
        if (start := start_id(self.codec)) is None:
            raise UserError(f"an empty context needs a start or end token, and {self.codec.name} has neither")
        return start

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids = self.codec.encode(string)
        wanted = self.codec.adds_bos and add_special_tokens is not False
        return [self.prefix_token_id, *ids] if wanted and ids[:1] != [self.codec.bos_id] else ids

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        owners, pairs = [], []
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length or len(ids) + 1, 1):
                owners.append(index)
                pairs.append(make_disjoint_window(window))
        totals = [0.0] * len(requests)
        for index, (likelihood, _) in zip(owners, self._score(pairs, disable_tqdm), strict=True):
            totals[index] += likelihood
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        groups = defaultdict(list)
        for index, request in enumerate(requests):
            groups[json.dumps(request.args[1], sort_keys=True)].append(index)
        texts = [""] * len(requests)
        for indices in groups.values():
            options = normalize_gen_kwargs(requests[indices[0]].args[1])
            prompts = {index: self.tok_encode(requests[index].args[0]) or [self.prefix_token_id] for index in indices}
            for batch in self._batches(sorted(indices, key=lambda index: -len(prompts[index])), disable_tqdm):
                for index, text in zip(batch, self._generate([prompts[i] for i in batch], options), strict=True):
                    texts[index] = text
                    self.cache_hook.add_partial("generate_until", requests[index].args, text)
        return texts

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        pairs = [(context or [self.prefix_token_id], continuation) for _, context, continuation in requests]
        results = self._score(pairs, disable_tqdm)
        for (key, _context, _continuation), result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def _score(self, pairs: Sequence[Pair], quiet: bool) -> list[tuple[float, bool]]:
        """Each continuation's log-likelihood, and whether greedy decoding would produce it."""
        readers = defaultdict(list)  # requests that differ only in their last token share one pass
        for index, (context, continuation) in enumerate(pairs):
            if continuation:
                readers[tuple(self._fit(context, len(continuation) - 1) + continuation[:-1])].append(index)
        likelihoods, greedy = [0.0] * len(pairs), [True] * len(pairs)
        for batch in self._batches(sorted(readers, key=len, reverse=True), quiet):
            for piece in predict(self.model, [Row(Ids((*ids, 0)), 0, len(ids) + 1) for ids in batch]):
                for logits, ids in zip(piece.logits, batch, strict=True):
                    for index in readers[ids]:
                        continuation = pairs[index][1]
                        offset = len(ids) + 1 - len(continuation) - piece.first  # of the continuation in this slice
                        first, stop = max(offset, 0), min(offset + len(continuation), len(logits))
                        if first < stop:
                            targets = piece.targets.new_tensor(continuation[first - offset : stop - offset])
                            log_probabilities = logits[first:stop].float().log_softmax(-1)
                            likelihoods[index] += float(log_probabilities.gather(1, targets[:, None]).double().sum())
                            greedy[index] &= bool((log_probabilities.argmax(-1) == targets).all())
        return list(zip(likelihoods, greedy, strict=True))

    def _generate(self, prompts: Sequence[list[int]], options: dict[str, Any]) -> list[str]:
        if unknown := options.keys() - {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"}:
            raise UserError(f"the task asks for generation options that longzoo lacks: {', '.join(sorted(unknown))}")
        stops, count = [stop for stop in options["until"] if stop], options["max_gen_toks"]
        rows: list[list[int]] = [[] for _ in prompts]
        open_rows = set(range(len(prompts)))
        for tokens in stream(
            self.model,
            [self._fit(prompt, count) for prompt in prompts],
            count,
            temperature=options.get("temperature", 1.0) if options["do_sample"] else 0.0,
            top_k=options.get("top_k") or None,
            top_p=options.get("top_p"),
            eos_id=self.codec.eos_id,
            banned_ids=banned_ids(self.codec, self.model),
        ):
            for row in sorted(open_rows):
                if (token := tokens[row]) is not None:
                    rows[row].append(token)
                text = self.codec.decode(rows[row])
                if token is None or any(stop in text for stop in stops):
                    open_rows.remove(row)
            if not open_rows:
                break
        texts = [self.codec.decode(row) for row in rows]
        return [text[: min((text.index(stop) for stop in stops if stop in text), default=None)] for text in texts]

    def _fit(self, context: list[int], following: int) -> list[int]:
        """The end of `context` that leaves room for `following` more inputs."""
        if self.max_length is None or len(context) + following <= self.max_length:
            return context
        if following >= self.max_length:
            raise UserError(f"an answer of {following} tokens leaves no context within --max-length {self.max_length}")
        self.cut_requests += 1
        return context[following - self.max_length :]

    def _batches(self, items: Sequence[T], quiet: bool) -> Iterator[Sequence[T]]:
        for start in tqdm(range(0, len(items), self.batch_size), unit="batch", disable=quiet or None, leave=False):
            yield items[start : start + self.batch_size]
