"""Reading a config or a record from a JSON file that may be damaged or absurd."""

import json
from pathlib import Path
from typing import Any

from ..errors import ModelError
from ..limits import MAX_JSON_BYTES, MAX_NESTING, is_nested_too_deep


def read_json(file: Path) -> dict[str, Any]:
    """A JSON object in UTF-8 or UTF-16, with or without a BOM, within the limits on size and nesting."""
    with file.open("rb") as stream:
        content = stream.read(MAX_JSON_BYTES + 1)
    if len(content) > MAX_JSON_BYTES:
        raise ModelError(
            f"{file} is larger than {MAX_JSON_BYTES >> 20} MiB, the limit for a config; is it a data file?"
        )
    too_deep = ModelError(f"{file} is nested more than {MAX_NESTING} levels deep, the limit for a config")
    try:
        # transformers 5 writes infinity as {"__float__": "Infinity"}.
        value = json.loads(content, object_hook=lambda item: float(item["__float__"]) if "__float__" in item else item)
    except RecursionError:
        raise too_deep from None
    except (ValueError, TypeError, OverflowError) as error:
        raise ModelError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ModelError(f"{file} must hold a JSON object, not a {type(value).__name__}")
    if is_nested_too_deep(value):
        raise too_deep
    return value
