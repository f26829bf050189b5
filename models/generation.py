"""Generation from any model, on token ids."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeAlias, TypedDict, Unpack

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from .base import LanguageModel, device_of
from .causal import CausalModel
from .decoding import Decoder
from .errors import ModelError
from .layers import Attention
from .limits import MAX_BATCH, MAX_LENGTH, require_memory
from .state import select, state_bytes, tensors

Tokens: TypeAlias = Sequence[int] | NDArray[np.integer[Any]] | Tensor
Prompts: TypeAlias = Sequence[Tokens] | NDArray[np.integer[Any]] | Tensor

READ_AHEAD = 16  # the most tokens that a GPU draws before the host waits for them
_NOT_FINITE = "the model's logits are not finite: its weights have diverged or its precision is too low"


class Options(TypedDict, total=False):
    """The keyword arguments of `stream`."""

    state: Any
    temperature: float
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float
    seed: int | None
    eos_id: int | Collection[int] | None
    banned_ids: Collection[int]
    slice_length: int
    steps: int | None


def generate(
    model: LanguageModel, prompts: Prompts, max_new_tokens: int = 128, **options: Unpack[Options]
) -> list[list[int]]:
    """The new ids of each prompt, without the end token. The options are those of `stream`."""
    if options.get("eos_id") is None:
        require_room(model, len(prompts), max_new_tokens)
    continuations: list[list[int]] = [[] for _ in range(len(prompts))]
    for tokens in stream(model, prompts, max_new_tokens, **options):
        for continuation, token in zip(continuations, tokens, strict=True):
            if token is not None:
                continuation.append(token)
    return continuations


# The caller may enter or leave inference mode between tokens, and a buffer made inside it cannot be updated outside.
@torch.inference_mode(False)
@torch.no_grad()
def stream(
    model: LanguageModel,
    prompts: Prompts,
    max_new_tokens: int = 128,
    *,
    state: Any = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float = 1.0,
    seed: int | None = None,
    eos_id: int | Collection[int] | None = None,
    banned_ids: Collection[int] = (),
    slice_length: int = 4096,
    steps: int | None = None,
) -> Iterator[list[int | None]]:
    """Yield each prompt's next id, or None for one that has produced `eos_id`, until all have ended.

    Prompts continue from `state`, which has a row for each or one for all. They may differ in length and are read
    `slice_length` ids at a time, so one can be a memory map. The model runs as in eval mode. Temperature 0
    is greedy. A row's randomness depends on `seed` and its index alone; without a seed, on torch's global generator.
    `repetition_penalty` acts on every id of the row's prompt and continuation, but not on those behind `state`.
    Neither `banned_ids` nor the model's `reserved_ids` are ever drawn. A diffusion model denoises the whole
    continuation in `steps` steps before the first id appears.
    """
    ids_filter = LogitFilter(model, temperature, top_k, top_p, banned_ids, min_p)
    _check_request(model, prompts, max_new_tokens, slice_length, steps, state)
    if not 0 < repetition_penalty < math.inf:
        raise ModelError(f"repetition_penalty must be above 0, and is 1 for none, not {repetition_penalty}")
    if repetition_penalty != 1 and not model.causal:
        raise ModelError(f"repetition_penalty is for models that generate from left to right, and not a {model.family}")
    if len(prompts) == 0 or max_new_tokens == 0:
        return
    longest = max(map(len, prompts))  # a causal model's caller may stop at any time after that
    require_room(model, len(prompts), longest + (0 if model.causal else max_new_tokens), min(slice_length, longest))
    generators = row_generators(seed, len(prompts))
    if model.causal:
        columns = _decode(
            model, prompts, state, max_new_tokens, ids_filter, repetition_penalty, generators, slice_length
        )
    else:
        with evaluating(model):
            columns = model.continue_prompts(prompts, max_new_tokens, ids_filter, generators, steps)  # type: ignore[operator]

    end_ids = () if eos_id is None else eos_id if isinstance(eos_id, Collection) else (eos_id,)
    ended = [False] * len(prompts)
    for column in columns:
        ended = [done or token in end_ids for done, token in zip(ended, column, strict=True)]
        if all(ended):
            return
        yield [None if done else token for done, token in zip(ended, column, strict=True)]


@torch.no_grad()
def beam_search(
    model: LanguageModel,
    prompt: Tokens,
    max_new_tokens: int,
    width: int,
    has_ended: Callable[[list[int]], bool],
    banned_ids: Collection[int] = (),
) -> list[int]:
    """The continuation with the best mean log-probability that `width` beams find, its last token included."""
    _check_request(model, [prompt], max_new_tokens, 1, None, None)
    require_room(model, width, len(prompt))
    banned = LogitFilter(model, banned_ids=banned_ids).banned
    logits, state = prefill(model, [prompt])
    decoder = Decoder(model, select(state, [0] * width), max_new_tokens - 1)
    beams: list[tuple[float, list[int], int]] = [(0.0, [], 0)]  # log-probability, ids, row of the state before
    ended: list[tuple[float, list[int]]] = []
    for length in range(1, max_new_tokens + 1):
        scores = logits.float().log_softmax(-1).index_fill(1, banned, -math.inf)
        scores = (scores + scores.new_tensor([beam[0] for beam in beams])[:, None]).flatten()
        best = scores.topk(min(2 * width, len(scores)))  # spares, for those that end
        parents, beams = beams, []
        for rank, (score, index) in enumerate(zip(best.values.tolist(), best.indices.tolist(), strict=True)):
            row, token = divmod(index, logits.shape[1])
            ids = [*parents[row][1], token]
            if length < max_new_tokens and not has_ended(ids):
                beams.append((score, ids, row))
            elif rank < width:
                ended.append((score / length, ids))
        beams, ended = beams[:width], sorted(ended, reverse=True)[:width]
        if not beams or (len(ended) == width and beams[0][0] / length <= ended[-1][0]):
            break
        spares = beams[:1] * (width - len(beams))
        last, rows = torch.tensor([(ids[-1], row) for _, ids, row in beams + spares], device=logits.device).T
        decoder.reorder(rows)
        with evaluating(model):
            logits = decoder(last)[: len(beams)]
    return ended[0][1] if ended else []


def require_room(model: LanguageModel, rows: int, length: int, at_once: int = 1) -> None:
    """Refuse `rows` rows of `length` tokens, read `at_once` at a time, if even a low estimate finds no room."""
    what = f"{rows:,} rows of {length:,} tokens"
    if rows > MAX_BATCH or length > MAX_LENGTH:
        raise ModelError(f"{what} are too many: the limits are {MAX_BATCH:,} rows and {MAX_LENGTH:,} tokens")
    weight = next(model.parameters())
    size = 16 * model.vocab_size * (1 if model.causal else length)  # logits, and their probabilities
    if isinstance(model, CausalModel):
        mixers = model.backbone.mixers()
        size += state_bytes([mixer.blank_state for mixer in mixers])
        caches = [part.config for mixer in mixers for part in mixer.modules() if isinstance(part, Attention)]
        cached = sum(2 * c.kv_heads * c.head_dim for c in caches if c.window is None)
        size += (cached * length + 4 * model.width * at_once) * weight.element_size()
    require_memory(rows * size, what, "ask for fewer or shorter ones", device_of(model))


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for a while, after which each module has its own mode back."""
    training = [module for module in model.modules() if module.training] if model.training else []
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def prefill(model: LanguageModel, prompts: Prompts, slice_length: int = 4096, state: Any = None) -> tuple[Tensor, Any]:
    """Read prompts, padded on the left, in slices. Returns the next logits (batch, vocabulary) and the state."""
    device = device_of(model)
    longest = max(len(prompt) for prompt in prompts)
    for start in range(0, max(longest, 1), slice_length):
        width = min(slice_length, longest - start)
        ids = torch.zeros(len(prompts), width, dtype=torch.int64)
        mask = torch.zeros(len(prompts), width, dtype=torch.bool)
        for row, prompt in enumerate(prompts):
            first = start - (longest - len(prompt))  # negative inside the padding
            if first + width > 0:
                piece = as_ids(prompt[max(first, 0) : first + width])
                ids[row, -len(piece) :] = piece
                mask[row, -len(piece) :] = True
        with evaluating(model):
            output = model(ids.to(device), state=state, mask=None if mask.all() else mask.to(device), last_only=True)
        state = output.state
    return output.logits[:, -1], state


class LogitFilter:
    """Turns logits (..., vocabulary) into the float32 probabilities that tokens are drawn from."""

    def __init__(
        self,
        model: LanguageModel,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        banned_ids: Collection[int] = (),
        min_p: float | None = None,
    ) -> None:
        if not 0 <= temperature < math.inf:
            raise ModelError(f"temperature must be 0 (greedy) or more, not {temperature}")
        if top_k is not None and top_k < 1:
            raise ModelError(f"top_k must be at least 1, not {top_k}")
        if top_p is not None and not 0 < top_p <= 1:
            raise ModelError(f"top_p must be above 0 and at most 1, not {top_p}")
        if min_p is not None and not 0 <= min_p <= 1:
            raise ModelError(f"min_p must lie from 0 to 1, not {min_p}")
        banned = sorted({*banned_ids, *model.reserved_ids})
        if banned and not 0 <= banned[0] <= banned[-1] < model.vocab_size:
            raise ModelError(
                f"banned ids run from {banned[0]} to {banned[-1]}, but the model has {model.vocab_size} ids"
            )
        if len(banned) == model.vocab_size:
            raise ModelError("every id is banned, so there is nothing to generate")
        self.temperature, self.top_k, self.top_p, self.min_p = temperature, top_k, top_p, min_p
        self.banned = torch.tensor(banned, dtype=torch.int64, device=device_of(model))

    def __call__(self, logits: Tensor) -> Tensor:
        probabilities, finite = self.unchecked(logits)
        if not finite.all():
            raise ModelError(_NOT_FINITE)
        return probabilities

    def unchecked(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """With whether each row's are of any use, which it does not wait for the device to find out."""
        logits = logits.float().index_fill(-1, self.banned, -math.inf)
        best, best_id = logits.max(-1, keepdim=True)
        finite = best[..., 0].isfinite()
        if self.temperature < torch.finfo(torch.float32).tiny:
            return torch.zeros_like(logits).scatter_(-1, best_id, 1.0), finite
        logits = (logits - best) / self.temperature
        if self.top_k is not None and self.top_k < logits.shape[-1]:
            kept, kept_ids = logits.topk(self.top_k)
            logits = torch.full_like(logits, -math.inf).scatter_(-1, kept_ids, kept)
        probabilities = logits.softmax(-1)
        if self.top_p is not None and self.top_p < 1:
            ordered, order = probabilities.sort(descending=True)
            ordered = ordered.masked_fill(ordered.cumsum(-1) - ordered >= self.top_p, 0.0)
            probabilities = probabilities.scatter(-1, order, ordered / ordered.sum(-1, keepdim=True))
        if self.min_p:
            probabilities = probabilities * (probabilities >= self.min_p * probabilities.amax(-1, keepdim=True))
            probabilities = probabilities / probabilities.sum(-1, keepdim=True)
        return probabilities, finite


def draw(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """Sample (..., vocabulary) by inverting its CDF at `uniform` (...) in [0, 1). An id of probability 0 never wins."""
    cumulative = probabilities.double().cumsum(-1)
    point = uniform.to(cumulative)[..., None] * cumulative[..., -1:]
    return (cumulative <= point).sum(-1)


def row_generators(seed: int | None, rows: int) -> list[np.random.Generator]:
    """One source of randomness per row, the same on every device and whatever the other rows are."""
    if seed is None:
        seed = int(torch.randint(2**62, ()))
    if seed < 0:
        raise ModelError(f"seed must not be negative, not {seed}")
    return [np.random.default_rng([seed, row]) for row in range(rows)]


def as_ids(tokens: Tokens) -> Tensor:
    """One row of ids as an int64 tensor on the CPU."""
    array = tokens.cpu().numpy() if isinstance(tokens, Tensor) else tokens
    array = np.asarray(list(array) if isinstance(array, bytes) else array)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ModelError(f"a prompt must be a row of token ids, not {array.dtype} of shape {array.shape}")
    return torch.from_numpy(array.astype(np.int64))


def _decode(
    model: LanguageModel,
    prompts: Prompts,
    state: Any,
    count: int,
    ids_filter: LogitFilter,
    penalty: float,
    generators: Sequence[np.random.Generator],
    slice_length: int,
) -> Iterator[list[int]]:
    if len(prompts) > 1 and {len(tensor) for tensor in tensors(state)} == {1}:
        state = select(state, [0] * len(prompts))
    logits, state = prefill(model, prompts, slice_length, state)
    decoder = Decoder(model, state, count - 1)
    del state  # the decoder's copy takes its place
    seen = None if penalty == 1 else _ids_in(prompts, logits.shape[1], slice_length).to(logits.device)
    done, tokens = 0, None
    while done < count:
        ahead = min(count - done, 1 if logits.is_cpu else min(done + 1, READ_AHEAD))
        uniforms = torch.from_numpy(np.stack([generator.random(ahead) for generator in generators], 1))
        columns = []
        with evaluating(model):  # not across the yield, where the caller may be training
            for uniform in uniforms.to(logits.device, non_blocking=True):
                logits = logits if tokens is None else decoder(tokens)
                if seen is not None:
                    logits = logits.float()
                    logits = torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
                probabilities, finite = ids_filter.unchecked(logits)
                tokens = draw(probabilities, uniform) * finite
                if seen is not None:
                    seen.scatter_(1, tokens[:, None], True)
                columns.append(tokens.where(finite, -1))
        for column in torch.stack(columns).tolist():
            if -1 in column:
                raise ModelError(_NOT_FINITE)
            yield column
        done += ahead


def _ids_in(prompts: Prompts, vocab_size: int, slice_length: int) -> Tensor:
    """(batch, vocabulary): whether each prompt holds each id."""
    seen = torch.zeros(len(prompts), vocab_size, dtype=torch.bool)
    for row, prompt in zip(seen, prompts, strict=True):
        for start in range(0, len(prompt), slice_length):
            row[as_ids(prompt[start : start + slice_length])] = True
    return seen


def _check_request(
    model: LanguageModel, prompts: Prompts, max_new_tokens: int, slice_length: int, steps: int | None, state: Any
) -> None:
    if max_new_tokens < 0:
        raise ModelError(f"max_new_tokens must not be negative, not {max_new_tokens}")
    if slice_length < 1:
        raise ModelError(f"slice_length must be at least 1, not {slice_length}")
    if steps is not None and model.causal:
        raise ModelError(f"steps is for diffusion models; {model.family} generates from left to right")
    if state is not None and not model.causal:
        raise ModelError(f"a {model.family} model has no state to continue from")
    limit = model.max_length
    for row, prompt in enumerate(prompts):
        if isinstance(prompt, str | int) or getattr(prompt, "ndim", 1) != 1:
            raise ModelError("prompts must be a batch of token ids, such as [tokenizer.encode(text)]")
        if len(prompt) == 0 and model.causal and not model.predicts_first:
            remedy = "start it with the tokenizer's start or end token"
            raise ModelError(
                f"prompt {row} is empty; {remedy if state is None else 'keep its last token out of the state'}"
            )
        if limit is not None and len(prompt) + max_new_tokens - 1 > limit:
            raise ModelError(
                f"prompt {row} has {len(prompt)} tokens and {max_new_tokens} more are asked for, "
                f"but this model reads at most {limit}"
            )
