"""Cases for a causal model: training step, prefill and decoding, beside transformers with the same weights."""

import copy
import inspect
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...models.base import IGNORE, LanguageModel
from ...models.decoding import Decoder
from ...models.layers.mixer import active_sizes
from . import llama_cpp
from .case import Case, Entrant, Setup, Work, on_default_matmul, training_step

DECODED = 64  # tokens per timed call


@dataclass(frozen=True)
class Transformers:
    """One setting of stock transformers, which loads the folder that our model saves."""

    name: str = "transformers"
    options: Mapping[str, Any] = field(default_factory=dict)  # for from_pretrained
    needs: Sequence[str] = ()
    compiled: bool = False
    max_length: int | None = None

    def entrant(self, model: LanguageModel, work: Callable[[Any], Work | Callable[[], Tensor]]) -> Entrant:
        return Entrant(
            self.name,
            lambda: work(self._load(model)),
            needs=("transformers", *self.needs),
            max_length=self.max_length,
            slow=self.compiled,
        )

    def _load(self, model: LanguageModel) -> Any:
        import transformers

        transformers.logging.disable_progress_bar()
        example = next(model.parameters())
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            twin = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=example.dtype, **self.options)
            for weight in twin.parameters():
                weight.data = weight.data.to(example.device, copy=True)  # out of the file's memory map
        return twin.to(example.device)


def training_case(
    model: LanguageModel,
    setup: Setup,
    shape: str,
    settings: Sequence[Transformers] = (),
    others: Callable[[Tensor], Sequence[Entrant]] = lambda ids: (),
    batch: int = 1,
) -> Case:
    """Forward and backward, with no optimiser. `others(ids)` gives more rivals, which predict ids[:, 1:]."""
    model.to(setup.device)
    ids = setup.ids(model.vocab_size, batch, setup.length)
    targets = torch.cat([ids[:, 1:], torch.full_like(ids[:, :1], IGNORE)], dim=1)

    def loss() -> Tensor:
        output = model(ids, targets=targets)
        mean: Tensor = output.loss_sum / output.count
        return mean

    def rival(setting: Transformers) -> Entrant:
        def work(twin: Any) -> Work:
            _compile_layers(twin, setting)
            return training_step(twin, lambda: twin(ids, labels=ids, use_cache=False).loss, setup)

        return setting.entrant(model, work)

    ours = Entrant("longzoo", lambda: training_step(model, loss, setup))
    return Case(
        shape=f"{shape}, {batch} × {setup.length:,} tokens",
        tokens=ids.numel(),
        flops=ids.numel() * model.flops_per_token(setup.length),
        ours=ours,
        rivals=[*on_default_matmul(ours, setup), *map(rival, settings), *others(ids)],
    )


def prefill_case(
    model: LanguageModel,
    setup: Setup,
    shape: str,
    settings: Sequence[Transformers] = (),
    others: Callable[[Tensor], Sequence[Entrant]] = lambda ids: (),
) -> Case:
    """Read one prompt. The result is the last position's logits, (1, 1, vocabulary)."""
    model.to(setup.device, setup.dtype).eval()
    ids = setup.ids(model.vocab_size, 1, setup.length)

    def rival(setting: Transformers) -> Entrant:
        def work(twin: Any) -> Callable[[], Tensor]:
            _compile_layers(twin, setting)
            keep_cache = not setting.compiled  # a cache would make every layer compile anew
            return torch.inference_mode()(lambda: twin(ids, use_cache=keep_cache, logits_to_keep=1).logits)

        return setting.entrant(model, work)

    head = 2 * _head_size(model)
    ours = Entrant("longzoo", lambda: torch.no_grad()(lambda: model(ids, last_only=True).logits))
    return Case(
        shape=f"{shape}, {setup.length:,} tokens",
        tokens=setup.length,
        flops=setup.length * (model.flops_per_token(setup.length) / 3 - head) + head,
        ours=ours,
        rivals=[*on_default_matmul(ours, setup), *map(rival, settings), *llama_cpp.entrants(model, ids), *others(ids)],
    )


def decoding_case(
    model: LanguageModel,
    setup: Setup,
    shape: str,
    settings: Sequence[Transformers] = (),
    others: Callable[[Tensor, Sequence[Tensor]], Sequence[Entrant]] = lambda prompt, tokens: (),
) -> Case:
    """Feed fixed tokens one by one after a prompt that is not timed. The result is (1, DECODED, vocabulary)."""
    model.to(setup.device, setup.dtype).eval()
    prompt = setup.ids(model.vocab_size, 1, setup.length)
    tokens = setup.ids(model.vocab_size, DECODED, 1, 1).unbind()

    def rival(setting: Transformers) -> Entrant:
        def work(twin: Any) -> Work:
            names = inspect.signature(twin.forward).parameters
            keyword = next(name for name in ("past_key_values", "cache", "cache_params") if name in names)
            forward = torch.compile(twin) if setting.compiled else twin

            def step(ids: Tensor, cache: Any) -> tuple[Tensor, Any]:
                output = (twin if cache is None else forward)(ids, use_cache=True, logits_to_keep=1, **{keyword: cache})
                return output[0], output[1]

            return _their_decoding(step, prompt, tokens)

        return setting.entrant(model, work)

    # A tied embedding is read as the head. Of an untied one, only a row is.
    vocabulary_sized = sum(w.nbytes for w in model.parameters() if w.dim() == 2 and len(w) == model.vocab_size)
    active = sum(int(size) * w.itemsize for w, size in active_sizes(model).items())  # of experts, the chosen ones
    weight_bytes = active - vocabulary_sized + _head_size(model) * setup.dtype.itemsize
    ours = Entrant("longzoo", lambda: our_decoding(model, prompt, tokens))
    narrow = []
    if setup.dtype == torch.float32:
        narrow.append(
            Entrant(
                "longzoo, bfloat16 weights",
                lambda: our_decoding(copy.deepcopy(model).bfloat16(), prompt, tokens),
                same_result=False,
                is_ours=True,
            )
        )
    engines = [*map(rival, settings), *llama_cpp.entrants(model, prompt, tokens), *others(prompt, tokens)]
    return Case(
        shape=f"{shape}, batch 1, {DECODED} tokens after a prompt of {setup.length:,}",
        tokens=DECODED,
        bytes_read=DECODED * weight_bytes,
        ours=ours,
        rivals=[reading(weight_bytes, DECODED, setup.device), *narrow, *engines],
    )


def reading(size: int, times: int, device: torch.device) -> Entrant:
    """Sums `size` bytes. A shared machine's bandwidth changes by the minute, so it takes its turns too."""

    def prepare() -> Callable[[], list[Tensor]]:
        buffer = torch.ones(size // 4, dtype=torch.float32, device=device)
        return lambda: [buffer.sum() for _ in range(times)]

    return Entrant("reading as many bytes", prepare, same_result=False, is_ours=True)


@torch.no_grad()
def our_decoding(model: LanguageModel, prompt: Tensor, tokens: Sequence[Tensor]) -> Work:
    """As `generate` does it. Setting the decoder up is part of the time, except on a GPU: there the prompt's last two
    tokens capture a graph that would serve thousands.
    """
    known = max(1, prompt.shape[1] - 2) if prompt.is_cuda else prompt.shape[1]
    state, ready = model(prompt[:, :known], last_only=True).state, list[Decoder]()

    @torch.no_grad()
    def set_up() -> None:
        ready[:] = [Decoder(model, state, prompt.shape[1] - known + len(tokens))]
        for token in prompt[:, known:].T:
            ready[0](token)

    @torch.no_grad()
    def run() -> list[Tensor]:
        if not ready:
            set_up()
        decoder = ready.pop()
        return [decoder(token[:, 0])[:, None].clone() for token in tokens]

    return Work(run, set_up if prompt.is_cuda else None, lambda results: torch.cat(list(results), dim=1))


def _their_decoding(
    step: Callable[[Tensor, Any], tuple[Tensor, Any]], prompt: Tensor, tokens: Sequence[Tensor]
) -> Work:
    with torch.inference_mode():
        _, after_prompt = step(prompt, None)
    fresh: list[Any] = []

    def before() -> None:
        with torch.inference_mode():
            fresh[:] = [copy.deepcopy(after_prompt)]  # caches may grow in place

    def run() -> list[Tensor]:
        state, results = fresh.pop(), []
        with torch.inference_mode():
            for token in tokens:
                logits, state = step(token, state)
                results.append(logits)
        return results

    return Work(run, before, arrange=lambda results: torch.cat(list(results), dim=1))


def _compile_layers(twin: Any, setting: Transformers) -> None:
    """Layers share one compiled graph, which is as fast as compiling the whole and far quicker to build."""
    if setting.compiled:
        for layer in twin.base_model.layers:
            layer.compile(dynamic=False)


def _head_size(model: LanguageModel) -> int:
    return max(w.numel() for w in model.parameters() if w.dim() == 2 and len(w) == model.vocab_size)
