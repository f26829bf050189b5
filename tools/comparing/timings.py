"""The results of two runs of a benchmark suite, side by side."""

import math
from pathlib import Path
from typing import Any

from ...models.formats.json_file import read_json
from ...utils.errors import UserError
from ...utils.tables import markdown_table
from ..benchmarks.report import FORMAT_VERSION, format_setting, median_error


def compare_timings(before: Path, after: Path) -> tuple[str, list[str]]:
    """A table of what both timed, and warnings."""
    (old, setting), (new, new_setting) = _read(before), _read(after)
    rows = []
    for key in (key for key in old if key in new):
        was, now = old[key], new[key]
        ratio = was["seconds"] / now["seconds"]
        error = ratio * math.hypot(*(median_error(row["samples"]) / row["seconds"] for row in (was, now)))
        speed_up = f"{ratio:.2f} ± {error:.2f}" if math.isfinite(error) else f"{ratio:.2f}"
        memory = [row["peak_bytes"] and row["peak_bytes"] / 1e6 for row in (was, now)]
        rows.append([key[0], f"{key[1]:,}", key[3], was["seconds"] * 1e3, now["seconds"] * 1e3, speed_up, *memory])
    if not rows:
        raise UserError(f"{before} and {after} have timed no case at the same size")
    warnings = [f"the first is from {setting}, and the second from {new_setting}"] if setting != new_setting else []
    if alone := sorted({key[0] for key in old.keys() ^ new.keys()}):
        warnings.append(f"left out, as only one of the two has them at that size: rows of {', '.join(alone)}")
    header = ["case", "length", "entrant", "ms before", "ms after", "speed-up", "MB before", "MB after"]
    return markdown_table(header, rows), warnings


def _read(file: Path) -> tuple[dict[tuple[str, int, str, str], Any], str]:
    record = read_json(file)
    try:
        if record["format_version"] > FORMAT_VERSION:
            raise UserError(f"{file} is from a newer longzoo; upgrade to read it")
        rows = {(o["name"], o["length"], o["shape"], row["name"]): row for o in record["results"] for row in o["rows"]}
        return {key: row for key, row in rows.items() if row["seconds"]}, format_setting(record)
    except (KeyError, TypeError):
        raise UserError(f"{file} is not the results.json of a benchmark") from None
