"""The tokenizer's files in a model folder, by their paths within it."""

import contextlib
import functools
import json
from collections.abc import Mapping
from pathlib import Path

from ..errors import ModelError

_DEFAULT_TEMPLATE, _NAMED_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
TOKENIZER_CONFIG = "tokenizer_config.json"
TOKENIZER_FILES = (  # as globs
    "tokenizer.json",
    TOKENIZER_CONFIG,
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    _DEFAULT_TEMPLATE,
    f"{_NAMED_TEMPLATES}/*.jinja",
)


def read_tokenizer_files(folder: Path) -> dict[str, bytes]:
    files = (file for pattern in TOKENIZER_FILES for file in sorted(folder.glob(pattern)) if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def templates_in(files: Mapping[str, bytes]) -> dict[str, str]:
    """The chat templates that have files of their own, by name."""
    templates = {}
    for name in filter(_is_template, files):
        try:
            templates["default" if name == _DEFAULT_TEMPLATE else Path(name).stem] = files[name].decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise ModelError(f"the model's {name} is not UTF-8 ({error.reason}); save it as UTF-8") from None
    return templates


def with_templates(files: Mapping[str, bytes], templates: Mapping[str, str]) -> dict[str, bytes]:
    """`files` with these chat templates in place of their own."""
    paths = {name: _DEFAULT_TEMPLATE if name == "default" else f"{_NAMED_TEMPLATES}/{name}.jinja" for name in templates}
    others = {name: content for name, content in files.items() if not _is_template(name)}
    return others | {paths[name]: template.encode() for name, template in templates.items()}


def with_class_named(files: Mapping[str, bytes], folder: Path) -> dict[str, bytes]:
    """`files`, naming the tokenizer class that transformers takes for `folder`.

    For some model types transformers overrules the class that a release names. Beside a config of another type, such as
    that of Qwen3.5's text part, the same files would split text differently.
    """
    with contextlib.suppress(Exception):  # a tokenizer that does not load is reported when it is needed
        config = files[TOKENIZER_CONFIG]
        named = {"tokenizer_class": _class_in(folder, config, (folder / "config.json").read_bytes())}
        if not named.items() <= json.loads(config).items():
            return {**files, TOKENIZER_CONFIG: json.dumps(json.loads(config) | named, indent=2).encode()}
    return dict(files)


@functools.lru_cache(maxsize=4)
def _class_in(folder: Path, *contents: bytes) -> str:
    """`contents` only keeps the cache from answering for files that have changed."""
    from transformers import AutoTokenizer

    return type(AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)).__name__


def _is_template(name: str) -> bool:
    return name == _DEFAULT_TEMPLATE or name.startswith(f"{_NAMED_TEMPLATES}/")
