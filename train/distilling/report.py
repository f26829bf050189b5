"""The report of `longzoo distill`: the teacher and three students, side by side."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...eval.scoring.divergence import Lesson, prepare_lesson
from ...eval.scoring.held_out import tile
from ...eval.scoring.rows import position_buckets
from ...eval.tasks.prose import recalls, write_prompt
from ...files import spelled, write_file, write_json
from ...kernels.cross_entropy import linear_cross_entropy, linear_kl_divergence
from ...models.base import IGNORE, LanguageModel
from ...models.conversion import ATTENTION, ConvertedPlan
from ...models.decoding import Decoder
from ...models.generation import prefill
from ...models.hybrid import NONE
from ...models.loading import load_model
from ...models.state import state_bytes
from ...models.teacher import Teacher
from ...utils.data import Corpus
from ...utils.data.cuts import resets_documents
from ...utils.errors import UserError
from ...utils.plots import Line, Panel, plot_files, plot_panels
from ...utils.tables import markdown_table
from ...utils.tokenizer import Tokenizer
from ..trainer import Part

FORMAT_VERSION = 1
DECODED = 32  # the tokens that are timed


class Comparison(Part):
    """Writes report.md, the same figures as report.json, and the loss by position."""

    def __init__(
        self, teacher: Teacher, untrained: ConvertedPlan, data: Corpus, tokenizer: Tokenizer, settings: Any
    ) -> None:
        self._teacher, self._untrained, self._data, self._tokenizer = teacher, untrained, data, tokenizer
        self._settings, self._picture = settings, settings.folder / f"report.{settings.plot_format}"

    def outputs(self) -> Sequence[Path]:
        return [self._picture.with_suffix(".md"), self._picture.with_suffix(".json"), *plot_files(self._picture)]

    def finish(self, load: Callable[[], LanguageModel]) -> None:
        s = self._settings
        if len(self._data) < 2:
            print("There is no report, since no data was held out")
            return
        rows = tile(
            self._data, s.row_length * s.eval_windows, s.eval_tokens, resets_documents(self._data, s.document_resets)
        )
        lessons = [prepare_lesson(self._teacher, [row]) for row in rows]
        results = {name: self._measure(model, lessons) for name, model in self._models(load)}
        sizes = {"rows": len(rows), "row_length": len(rows[0]) - 1, "report_length": s.report_length}
        write_json(self._picture.with_suffix(".json"), spelled({"format": FORMAT_VERSION, **sizes, "models": results}))
        lines = {name: Line(*zip(*own["loss_by_position"], strict=True)) for name, own in results.items()}
        plot_panels(self._picture, [Panel(lines, xlabel="position (tokens)", ylabel="loss (nats)", logx=True)])
        text = _describe(results, **sizes)
        write_file(
            self._picture.with_suffix(".md"), f"# Conversion\n\n{text}\n\n[Loss by position]({self._picture.name})\n"
        )
        print(text)

    def _models(self, load: Callable[[], LanguageModel]) -> Iterator[tuple[str, LanguageModel]]:
        """One at a time, in the teacher's type. Switched off, the new mixers other than attention add nothing."""
        like, plan = self._teacher.model.lm_head.weight, self._untrained
        yield "teacher", self._teacher.model
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self._settings.seed)
            untrained = plan.load(like.dtype, like.device)
        yield "untrained student", untrained
        del untrained
        yield "trained student", load_model(self._settings.folder, like.dtype, like.device)
        pairs = list(zip(plan.old.specs(), plan.new.specs(), strict=True))
        left = [[name for name in new.mixers if name in (*ATTENTION, *old.mixers)] for old, new in pairs]
        if left != [[*new.mixers] for _, new in pairs] and all(
            own or new.mlp for own, (_, new) in zip(left, pairs, strict=True)
        ):
            layers = ["+".join(own) or NONE for own in left]
            yield "recurrence off", load_model(self._settings.folder, like.dtype, like.device, layers=layers)

    def _measure(self, model: LanguageModel, lessons: Sequence[Lesson]) -> dict[str, Any]:
        kl, loss = torch.cat([self._scores(Teacher(model), lesson) for lesson in lessons], 1).double().cpu()
        counted, length = torch.cat([lesson.targets != IGNORE for lesson in lessons]).cpu(), kl.shape[1]

        def mean(values: Tensor, first: int = 0, stop: int | None = None) -> float:
            return float(values[:, first:stop][counted[:, first:stop]].mean())

        buckets = position_buckets(max(2, length))
        return {
            "kl": mean(kl),
            "late_kl": mean(kl, length // 2),
            "loss": mean(loss),
            "loss_by_position": [(stop - 1, mean(loss, first - 1, stop - 1)) for first, stop in buckets],
            **self._recall(model, length),
            **self._at_length(model),
        }

    def _scores(self, reader: Teacher, lesson: Lesson) -> Tensor:
        """(2, 1, length): each token's KL from the teacher, and its loss, from one pass of the model."""
        own = reader.teaching(reader.read(lesson.ids, lesson.reset)[0])
        kl = linear_kl_divergence(*own, *self._teacher.teaching(lesson.hidden), reduction="none")
        return torch.stack((kl, linear_cross_entropy(*own, lesson.targets, reduction="none")))

    def _recall(self, model: LanguageModel, length: int) -> dict[str, int]:
        """The same passkeys for every model, at depths that are spread evenly."""
        trials, tokenizer = self._settings.recall_trials, self._tokenizer
        try:
            rngs = [np.random.default_rng([self._settings.seed, trial]) for trial in range(trials)]
            prompts = [write_prompt(tokenizer, length, (n + 0.5) / trials, rng) for n, rng in enumerate(rngs)]
        except UserError:  # the rows are too short for the question, or the data is ids without a tokenizer
            prompts = []
        return {"recalled": sum(recalls(model, tokenizer, [x], length)[0] for x in prompts), "asked": len(prompts)}

    def _at_length(self, model: LanguageModel) -> dict[str, float]:
        text = self._data.read(0, min(len(self._data), self._settings.report_length))[0]
        logits, state = prefill(model, [np.resize(text, self._settings.report_length).tolist()])
        decoder, token, times = Decoder(model, state, DECODED), logits.argmax(-1), []
        for _ in range(DECODED):
            started = time.perf_counter()
            token = decoder(token).argmax(-1)
            token.item()  # which waits for a GPU
            times.append(time.perf_counter() - started)
        return {"state_bytes": state_bytes(state), "tokens_per_s": 1 / float(np.median(times))}


def _describe(results: dict[str, Any], rows: int, row_length: int, report_length: int) -> str:
    header = ["Model", "KL", "KL, second half", "Loss", "Passkeys recalled", "State (MB)", "Decoding (tokens/s)"]
    table = [
        [
            name, *(f"{own[key]:.4f}" for key in ("kl", "late_kl", "loss")),
            f"{own['recalled']} of {own['asked']}" if own["asked"] else "",
            own["state_bytes"] / 1e6, own["tokens_per_s"],
        ]
        for name, own in results.items()
    ]  # fmt: skip
    return (
        f"{markdown_table(header, table)}\n\n"
        f"KL from the teacher and loss are in nats, on {rows:,} held-out rows of {row_length:,} tokens. Passkeys are "
        f"generated after prompts of that length. State and decoding are for one row, after {report_length:,} tokens."
    )
