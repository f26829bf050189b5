"""A causal model as lm-evaluation-harness sees it. Importing this module needs the `eval` extra."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from ...models.base import LanguageModel
from ...models.generation import beam_search, require_room, stream
from ...models.limits import MAX_BATCH, MAX_LENGTH
from ...utils.errors import UserError
from ...utils.inference import banned_ids
from ...utils.tokenizer import Tokenizer
from .rows import Ids, Row, predict

T = TypeVar("T")
Pair = tuple[list[int], list[int]]  # context, continuation
_OPTIONS = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p", "num_beams"}
# transformers' settings at the values that turn them off
_OFF = dict(repetition_penalty=1, length_penalty=1, typical_p=1, num_return_sequences=1, use_cache=True)
_OFF |= dict.fromkeys(("min_p", "min_length", "min_new_tokens", "no_repeat_ngram_size", "early_stopping"), 0)


class HarnessModel(TemplateLM):  # type: ignore[misc]
    """Contexts are cut to `max_length`: by default the model's own limit, and none for a recurrent model."""

    def __init__(
        self, model: LanguageModel, tokenizer: Tokenizer, batch_size: int = 8, max_length: int | None = None
    ) -> None:
        super().__init__()
        if not model.causal:
            raise UserError(f"the harness needs a causal model; eval/perplexity.py gives the bound of {model.family}")
        for name, value, most in [("--batch-size", batch_size, MAX_BATCH), ("--max-length", max_length, MAX_LENGTH)]:
            if value is not None and not 1 <= value <= most:
                raise UserError(f"{name} must be at least 1 and at most {most:,}, not {value}")
        self.model, self.codec, self.batch_size = model, tokenizer.for_model(model), batch_size
        self.max_length = max_length or model.max_length or getattr(model.config, "max_position_embeddings", None)
        self.cut_requests = 0  # how many lost the start of their context

    @property
    def eot_token_id(self) -> int | None:
        return self.codec.eos_id

    @property
    def prefix_token_id(self) -> int:
        if (start := self.codec.start_id) is None:
            raise UserError(f"an empty context needs a start or end token, and {self.codec.name} has neither")
        return start

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids = self.codec.encode(string)
        start = self.codec.prompt_start if add_special_tokens is not False else []
        return ids if ids[:1] == start else start + ids

    def _encode_pair(self, context: str, continuation: str) -> Pair:
        """A continuation keeps the ids that it has behind its context, unless a token would span the two."""
        before = context.rstrip()
        continuation = context[len(before) :] + continuation
        if not before and (ids := self.codec.encode(continuation))[:1] == [self.prefix_token_id]:
            return ids[:1], ids[1:]
        for lead in (before, "\n", "."):  # some lead, since a tokenizer may put a space before a text's start
            known, whole = self.codec.encode(lead), self.codec.encode(lead + continuation)
            if len(whole) > len(known) and whole[: len(known)] == known:
                return self.tok_encode(before), whole[len(known) :]
        return self.tok_encode(before), self.codec.encode(continuation)

    def loglikelihood(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        encoded = [(request.args, *self._encode_pair(*request.args)) for request in requests]
        return self._loglikelihood_tokens(encoded, disable_tqdm)

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        owners, pairs = [], []
        for index, request in enumerate(requests):
            # The harness's own backends score a tokenizer's BOS too, and published figures count it.
            ids = self.tok_encode(request.args[0], self.codec.start_id == self.codec.bos_id)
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
        greedy = [bool(continuation) for _, continuation in pairs]
        likelihoods = [0.0 if has_tokens else -math.inf for has_tokens in greedy]  # else an empty choice would win
        for batch in self._batches(sorted(readers, key=len, reverse=True), quiet):
            require_room(self.model, len(batch), len(batch[0]))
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
        if unknown := [
            key for key, value in options.items() if key not in _OPTIONS and value not in (None, _OFF.get(key))
        ]:
            raise UserError(f"the task asks for generation options that longzoo lacks: {', '.join(sorted(unknown))}")
        stops, ends, count = [stop for stop in options["until"] if stop], self.codec.end_ids, options["max_gen_toks"]
        named = {index for token, index in self.codec.special_tokens.items() if any(token in stop for stop in stops)}
        banned, prompts = banned_ids(self.codec, self.model) - named, [self._fit(prompt, count) for prompt in prompts]

        def answer(ids: list[int]) -> tuple[str, bool]:
            """The text before the first stop, and whether there is one."""
            text = self.codec.decode(ids[:-1] if (ended := bool(ids) and ids[-1] in ends) else ids, keep=named)
            stop = min((text.index(stop) for stop in stops if stop in text), default=None)
            return text[:stop], ended or stop is not None

        if (width := options.get("num_beams") or 1) > 1:
            if options["do_sample"]:
                raise UserError("the task asks for beams that sample; set its do_sample to false or num_beams to 1")
            rows = [beam_search(self.model, ids, count, width, lambda new: answer(new)[1], banned) for ids in prompts]
            return [answer(row)[0] for row in rows]
        rows, open_rows = [[] for _ in prompts], set(range(len(prompts)))
        for tokens in stream(
            self.model,
            prompts,
            count,
            temperature=options.get("temperature", 1.0) if options["do_sample"] else 0.0,
            top_k=options.get("top_k") or None,
            top_p=options.get("top_p"),
            eos_id=ends,
            banned_ids=banned,
        ):
            for row in sorted(open_rows):
                if (token := tokens[row]) is not None:
                    rows[row].append(token)
                if token is None or answer(rows[row])[1]:
                    open_rows.remove(row)
            if not open_rows:
                break
        return [answer(row)[0] for row in rows]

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
