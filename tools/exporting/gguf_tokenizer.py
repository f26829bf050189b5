"""A tokenizer as GGUF's metadata.

llama.cpp does not run a tokenizer's own pipeline. It has byte-level BPE, with a list of named rules for splitting text
into words, and SentencePiece's BPE. A tokenizer that is neither is refused, since it would give the model other ids.
"""

import json
from collections.abc import Iterator
from typing import Any

from gguf import TokenType

from ...utils.errors import UserError
from ...utils.tokenizer import Tokenizer

_BYTE_LEVEL, _DIGITS = "GPT-2's pattern", "single digits"  # the splits that have no pattern in tokenizer.json
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_QWEN2 = _WORDS + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES
_QWEN35 = _WORDS + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _SPACES
_GPT4 = _WORDS + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES
_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
_TEKKEN = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*" + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES
# llama.cpp's name for a rule, by its splits and by whether a word that is in the vocabulary skips the merges.
RULES = {
    ((_BYTE_LEVEL,), False): "gpt-2",
    ((_DIGITS, _BYTE_LEVEL), False): "smollm",
    ((_QWEN2,), False): "qwen2",
    ((_QWEN35,), False): "qwen35",
    ((_GPT4,), False): "dbrx",
    ((_GPT4,), True): "llama-bpe",
    ((_TEKKEN,), True): "tekken",
}
_SPACE = "▁"


def tokenizer_metadata(tokenizer: Tokenizer, end_ids: list[int]) -> dict[str, Any]:
    """By the names of `GGUFWriter`'s methods, without their `add_`."""
    if not tokenizer.reads_text:
        raise UserError("a GGUF file holds its tokenizer, and this model has none; name one with --tokenizer")
    pipeline = json.loads(tokenizer.files().get("tokenizer.json", "{}"))
    if (kind := pipeline.get("model", {}).get("type")) != "BPE":
        raise _refusal(f"is {kind or 'not a tokenizer.json'}, and only BPE is written")
    bpe, steps = pipeline["model"], [*_steps(pipeline.get("normalizer")), *_steps(pipeline.get("pre_tokenizer"))]
    if bpe.get("continuing_subword_prefix") or bpe.get("end_of_word_suffix"):
        raise _refusal("marks the parts of words")
    tokens, types = _vocabulary(pipeline, tokenizer.vocab_size)
    is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
    return {
        "token_list": tokens,
        "token_types": types,
        **(_byte_level(bpe, steps) if is_byte_level else _sentencepiece(bpe, steps, tokens)),
        "bos_token_id": tokenizer.start_id,
        "add_bos_token": bool(tokenizer.prompt_start),
        "add_eos_token": False,
        "unk_token_id": tokenizer.unk_id,
        "pad_token_id": tokenizer.pad_id,
        **dict(zip(("eos_token_id", "eot_token_id", "eom_token_id"), end_ids, strict=False)),  # each ends generation
        "chat_template": [{"name": name, "template": text} for name, text in tokenizer.chat_templates.items()],
    }


def _vocabulary(pipeline: dict[str, Any], size: int) -> tuple[list[str], list[TokenType]]:
    tokens, types = [f"[unused {index}]" for index in range(size)], [TokenType.UNUSED] * size
    bpe = pipeline["model"]
    byte_tokens = _byte_tokens() if bpe.get("byte_fallback") else set()
    for token, index in bpe["vocab"].items():
        tokens[index], types[index] = token, TokenType.NORMAL
    for added in pipeline.get("added_tokens", ()):
        tokens[added["id"]] = added["content"]
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    return tokens, [TokenType.BYTE if token in byte_tokens else kind for token, kind in zip(tokens, types, strict=True)]


def _byte_level(bpe: dict[str, Any], steps: list[dict[str, Any]]) -> dict[str, Any]:
    splits = []
    for step in steps:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                splits += [_BYTE_LEVEL] if step.get("use_regex", True) else []
            case {"type": "Digits", "individual_digits": True}:
                splits.append(_DIGITS)
            case {"type": "Split", "behavior": "Isolated"} | {"type": "Split", "behavior": "Removed", "invert": True}:
                splits.append(step["pattern"].get("Regex"))
            case {"type": "NFC"}:  # llama.cpp leaves this out for every model, and nearly all text is in NFC already
                pass
            case _:
                raise _refusal(f"has a {step['type']} step that llama.cpp lacks")
    if not bpe["merges"] and not bpe.get("ignore_merges"):
        # Bytes, for which any rule will do. llama.cpp insists on a list of merges, so it gets one that never applies.
        return {"tokenizer_model": "gpt2", "tokenizer_pre": "gpt-2", "token_merges": ["<no> <merges>"]}
    if (rule := RULES.get((tuple(splits), bool(bpe.get("ignore_merges"))))) is None:
        raise _refusal(f"splits words by a rule that is not one of {', '.join(RULES.values())}")
    return {"tokenizer_model": "gpt2", "tokenizer_pre": rule, "token_merges": [" ".join(m) for m in bpe["merges"]]}


def _sentencepiece(bpe: dict[str, Any], steps: list[dict[str, Any]], tokens: list[str]) -> dict[str, Any]:
    """llama.cpp merges the pair that makes the token with the highest score, so a score is minus its merge's rank."""
    if not bpe.get("byte_fallback") or not _byte_tokens() <= {*tokens}:
        raise _refusal("has no token for some bytes")
    adds_space = False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": prefix} if prefix == _SPACE:
                adds_space = True
            case {"type": "Metaspace", "replacement": mark, "prepend_scheme": scheme} if mark == _SPACE:
                adds_space = adds_space or scheme != "never"
            case {"type": "Replace", "pattern": {"String": " "}, "content": mark} if mark == _SPACE:
                pass
            case _:
                raise _refusal(f"has a {step['type']} step that llama.cpp lacks")
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(bpe["merges"])))}
    scores = [-float(ranks.get(token, len(bpe["merges"]))) for token in tokens]
    return dict(tokenizer_model="llama", tokenizer_pre="default", token_scores=scores, add_space_prefix=adds_space)


def _steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Those of a normalizer or a pre-tokenizer, which may be a sequence of others."""
    if stage and stage["type"] == "Sequence":
        for inner in stage.get("normalizers") or stage.get("pretokenizers") or ():
            yield from _steps(inner)
    elif stage:
        yield stage


def _byte_tokens() -> set[str]:
    return {f"<0x{byte:02X}>" for byte in range(256)}


def _refusal(reason: str) -> UserError:
    return UserError(f"GGUF cannot hold this model's tokenizer, which {reason}; use --format transformers")
