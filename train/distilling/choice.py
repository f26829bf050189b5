"""Which layers keep their attention: each is given back in turn, and those that lower the student's KL most stay."""

from collections.abc import Sequence
from pathlib import Path

from ...eval.scoring.divergence import divergences, prepare_lesson
from ...eval.scoring.rows import Row
from ...files import claim, spelled, write_json
from ...models.base import IGNORE
from ...models.causal import CausalModel
from ...models.errors import require_known_format
from ...models.formats.json_file import read_json
from ...models.teacher import Teacher
from ...utils.errors import UserError

FILE, FORMAT_VERSION = "choice.json", 1


def measure_layers(
    folder: Path, student: CausalModel, teacher: Teacher, converted: Sequence[int], rows: Sequence[Row]
) -> None:
    """Write the KL of `student` with each of its `converted` blocks in turn replaced by the teacher's."""
    claim(folder / FILE)
    lessons, blocks = [prepare_lesson(teacher, [row]) for row in rows], student.backbone.layers
    count, found = sum(int((lesson.targets != IGNORE).sum()) for lesson in lessons), {}
    for index in converted:
        own, blocks[index] = blocks[index], teacher.model.backbone.layers[index]
        total = sum(divergences(student, teacher, lesson, len(rows[0])).sum().item() for lesson in lessons)
        found[index], blocks[index] = total / max(1, count), own
    write_json(folder / FILE, spelled({"format": FORMAT_VERSION, "kl_with_layer_restored": found}))


def kept_layers(folder: Path, share: float) -> list[int]:
    """The best `share` of the layers that were measured: at least one, and never all."""
    if not (folder / FILE).is_file():
        raise UserError(f"{folder / FILE} is missing, so the layers that keep their attention are not known")
    record = read_json(folder / FILE)
    require_known_format(folder / FILE, "choice", record["format"], FORMAT_VERSION)
    found = record["kl_with_layer_restored"]
    count = min(max(1, round(share * len(found))), len(found) - 1)
    return sorted(map(int, sorted(found, key=lambda layer: float(found[layer]))[:count]))
